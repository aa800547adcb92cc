"""The shapes that are timed, and the least bytes that each must move."""

import math
from collections.abc import Sequence

import torch

from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import Dtypes, Inputs, Workload

_AWKWARD = (2047, 4097, 32768)
_HIDDEN = (1024, 2048, 4096, 5120, 8192, 12288, 16384)
_WIDTHS = {
    "softmax": (512, 1024, 2048, 4096, 8192, 16384, *_AWKWARD),
    "layer_norm": (*_HIDDEN, *_AWKWARD),
    "rms_norm": (*_HIDDEN, *_AWKWARD),
    "bias_gelu": (4096, 16384),
    "swiglu": (5504, 14336),
    "gated_activation": (14336,),
    "cross_entropy": (6400, 50304, 128256),
    "linear_cross_entropy": (128256,),
    "rotary": (64, 128),
    "split_qkv": (64, 128),
    "weighted_gated_activation": (768, 2048),
    "permute": (2048, 7168),
}


def default_widths(workload: Workload) -> Sequence[int]:
    return _WIDTHS.get(workload.op, (1024, 4096, 8192))


def case_of_size(workload: Workload, cols: int, dtype: torch.dtype, mib: float) -> Case:
    """Returns a case whose tensors have about `mib` MiB.

    Attention scores get twice that, or up to eight times to be square. Logits that are taken in
    chunks of tokens get eight times, to have several chunks.
    """
    elements = int(mib * 2**20) // dtype.itemsize
    if workload.name == "linear_cross_entropy_promised":
        elements *= 8
    elif workload.op in ("split_qkv", "permute"):  # their largest tensors are several of the shape
        elements //= 4
    if workload.op == "softmax":
        queries = min(cols, max(1, 8 * elements // cols))
        heads = min(4, max(1, 8 * elements // (queries * cols)))
        shape = (max(1, 2 * elements // (heads * queries * cols)), heads, queries, cols)
    else:
        shape = (max(1, elements // (16 * cols)), 2, 8, cols)
    return Case(workload, shape, Dtypes.all(dtype))


def least_bytes(case: Case, inputs: Inputs) -> tuple[float, float]:
    """Returns the least bytes that forward and backward must each move.

    Parameters and row statistics are too small to count.
    """
    workload, (queries, keys) = case.workload, case.shape[-2:]
    size = math.prod(case.shape) * case.dtypes.x.itemsize
    unread = (queries - 1) / (2 * keys) if workload.causal else 0  # past the diagonal
    mask = inputs["mask"].numel() * (1 - unread) if "mask" in inputs else 0
    forward, backward = workload.passes
    return (forward - unread) * size + mask, (backward - 2 * unread) * size + mask * workload.drops
