"""Other implementations of the workloads. Each entry returns its forward call, or None."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import DROPOUT_P, EPS, SCALE, Inputs

Forward = Callable[[], Any]


def _eager(case: Case, inputs: Inputs) -> Forward:
    drop = partial(F.dropout, p=DROPOUT_P) if case.workload.drops else lambda values: values
    if case.workload.op != "softmax":
        return lambda: case.workload.eager(drop, **inputs)

    # As a model would have it: the mask is made once, and rows with no visible key are not mended.
    x, mask = inputs["x"], inputs.get("mask")
    if case.workload.causal:
        queries, keys = x.shape[-2:]
        future = x.new_ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        mask = future if mask is None else mask | future
    if mask is None:
        return lambda: drop(torch.softmax(x * SCALE, -1))
    return lambda: drop(torch.softmax((x * SCALE).masked_fill(mask, -10000.0), -1))


def _compiled(case: Case, inputs: Inputs) -> Forward:
    torch.compiler.reset()
    config = importlib.import_module("torch._functorch.config")
    if hasattr(config, "donated_buffer"):
        config.donated_buffer = False  # type: ignore[attr-defined]  # backward runs many times
    return torch.compile(_eager(case, inputs), fullgraph=True, dynamic=False)


def _liger(case: Case, inputs: Inputs) -> Forward | None:
    liger = importlib.import_module("liger_kernel.transformers.functional")
    x, weight = inputs["x"], inputs.get("weight")

    def cross_entropy() -> Tensor:
        # Liger overwrites the logits with their gradient, which it computes in forward.
        logits, target = x.flatten(0, -2), inputs["target"].flatten()
        return liger.liger_cross_entropy(logits, target, label_smoothing=0.1, reduction="mean")

    return {
        "layer_norm": lambda: liger.liger_layer_norm(x, weight, inputs["norm_bias"], EPS),
        "rms_norm": lambda: liger.liger_rms_norm(x, weight, EPS),
        "swiglu": lambda: liger.liger_swiglu(*(x + inputs["bias"]).chunk(2, -1)),
        "cross_entropy": cross_entropy,
    }.get(case.workload.name)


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


def _apex(case: Case, inputs: Inputs) -> Forward | None:
    name, x, weight = case.workload.name, inputs["x"], inputs.get("weight")
    if name == "causal_softmax":
        causal = importlib.import_module("scaled_upper_triang_masked_softmax_cuda")
        return lambda: _ApexSoftmax.apply(causal, x.flatten(0, 1)).view(x.shape)
    if name == "masked_softmax":
        masked = importlib.import_module("scaled_masked_softmax_cuda")
        return lambda: _ApexSoftmax.apply(masked, x, inputs["mask"])
    norms = importlib.import_module("apex.normalization.fused_layer_norm")
    shape = x.shape[-1:]
    return {
        "layer_norm": lambda: norms.fused_layer_norm_affine(
            x, weight, inputs["norm_bias"], shape, EPS
        ),
        "rms_norm": lambda: norms.fused_rms_norm_affine(x, weight, shape, EPS),
    }.get(name)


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
    "liger": _liger,
    "apex": _apex,
    "apex-fast": _apex_fast,
}
