"""Other implementations of the workloads, each with the call that it is best at.

An entry takes a case and its inputs, and returns its forward call, or None. It may change the
inputs to suit that call: backward is timed for those that then require a gradient. Where a peer
lacks a part of our op, such as the bias, it is timed without that part.
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels import torch_private
from megatron_kernels.bench import core, liger
from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import Inputs, Workload
from megatron_kernels.checks.workloads.layers import DROPOUT_P, EPS, SCALE
from megatron_kernels.checks.workloads.losses import LABEL_SMOOTHING

Forward = Callable[[], Any]


def _eager(case: Case, inputs: Inputs, compiled: bool = False) -> Forward:
    drop = partial(F.dropout, p=DROPOUT_P) if case.workload.drops else lambda values: values
    if case.workload.op == "softmax":
        softmax = _softmax(case.workload.causal, inputs["x"], inputs.get("mask"), compiled)
        return lambda: drop(softmax())
    if case.workload.name == "cross_entropy":  # with no fp32 copy of the logits
        logits, target = inputs["x"], inputs["target"].flatten()
        options: dict[str, Any] = {"reduction": "none", "label_smoothing": LABEL_SMOOTHING}
        return lambda: F.cross_entropy(logits.flatten(0, -2), target, **options)
    return lambda: case.workload.eager(drop, **inputs)


def _softmax(causal: bool, x: Tensor, mask: Tensor | None, compiled: bool) -> Forward:
    """Returns torch's softmax as a model would write it, without zeroing fully hidden rows."""
    queries, keys = x.shape[-2:]

    def hidden() -> Tensor | None:
        if not causal:
            return mask
        last_visible = torch.arange(keys - queries, keys, device=x.device)
        future = torch.arange(keys, device=x.device) > last_visible[:, None]
        return future if mask is None else mask | future

    # Eager torch makes the mask once. Compiled code does better to work it out than to read it.
    made_once = None if compiled else hidden()

    def softmax() -> Tensor:
        scaled, where = x * SCALE, hidden() if compiled else made_once
        return torch.softmax(scaled if where is None else scaled.masked_fill_(where, -10000.0), -1)

    return softmax


def _compiled(case: Case, inputs: Inputs) -> Forward:
    torch.compiler.reset()
    torch_private.keep_compiled_buffers()
    return torch.compile(_eager(case, inputs, compiled=True), fullgraph=True, dynamic=False)


class _ApexSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, extension: Any, x: Tensor, *mask: Tensor) -> Tensor:
        y = extension.forward(x, *mask, SCALE)
        ctx.extension = extension
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.extension.backward(dy, *ctx.saved_tensors, SCALE), None


# The extension that each workload needs. apex can be installed without any of them.
_APEX = {
    "causal_softmax": "scaled_upper_triang_masked_softmax_cuda",
    "masked_softmax": "scaled_masked_softmax_cuda",
    **dict.fromkeys(
        ["layer_norm", "layer_norm_from_output", "rms_norm", "rms_norm_from_output"],
        "fused_layer_norm_cuda",
    ),
}


def _apex(case: Case, inputs: Inputs) -> Forward | None:
    name, x = case.workload.name, inputs["x"]
    if name not in _APEX:
        return None
    extension = importlib.import_module(_APEX[name])
    if name == "causal_softmax":
        return lambda: _ApexSoftmax.apply(extension, x.flatten(0, 1)).view(x.shape)
    if name == "masked_softmax":
        return lambda: _ApexSoftmax.apply(extension, x, inputs["mask"])
    norms = importlib.import_module("apex.normalization.fused_layer_norm")
    norm = getattr(norms, f"fused_{case.workload.op}_affine")
    parameters = [inputs[key] for key in ("weight", "norm_bias") if key in inputs]
    options = {"memory_efficient": True} if name.endswith("from_output") else {}
    return lambda: norm(x, *parameters, x.shape[-1:], EPS, **options)


def _apex_fast(case: Case, inputs: Inputs) -> Forward | None:
    if case.workload.name != "layer_norm":
        return None
    contrib = importlib.import_module("apex.contrib.layer_norm.layer_norm")
    module = contrib.FastLayerNorm(case.shape[-1], EPS)
    parameters = {"weight": inputs["weight"], "bias": inputs["norm_bias"]}
    return lambda: torch.func.functional_call(module, parameters, inputs["x"])


PEERS: dict[str, Callable[[Case, Inputs], Forward | None]] = {
    "eager": _eager,
    "compile": _compiled,
    "liger": liger.call,
    "core": core.call,
    "apex": _apex,
    "apex-fast": _apex_fast,
}


def at_hand(workload: Workload) -> list[str]:
    """Returns the installed peers that have this workload on a GPU, without importing them."""
    modules = {
        "eager": "torch",
        "compile": "triton",
        "liger": "liger_kernel" if workload.name in liger.CALLS else None,
        "core": "megatron" if workload.name in core.CALLS else None,
        "apex": _APEX.get(workload.name),
        "apex-fast": "fast_layer_norm" if workload.name == "layer_norm" else None,
    }
    return [peer for peer, name in modules.items() if name and importlib.util.find_spec(name)]
