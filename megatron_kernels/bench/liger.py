"""Liger's kernels as peers; peers.py has the rules."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import Inputs
from megatron_kernels.checks.workloads.layers import EPS, SCALE
from megatron_kernels.checks.workloads.losses import LABEL_SMOOTHING

Forward = Callable[[], Any]


def call(case: Case, inputs: Inputs) -> Forward | None:
    if case.workload.name not in CALLS:
        return None
    liger = importlib.import_module("liger_kernel.transformers.functional")
    return CALLS[case.workload.name](liger, inputs)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_()


def _softmax(liger: Any, inputs: Inputs) -> Forward:
    inputs["x"] = inputs["x"].detach()
    inputs["scaled"] = scaled = _leaf(inputs["x"] * SCALE)
    return lambda: liger.liger_softmax(scaled)


def _layer_norm(liger: Any, inputs: Inputs) -> Forward:
    return lambda: liger.liger_layer_norm(inputs["x"], inputs["weight"], inputs["norm_bias"], EPS)


def _rms_norm(liger: Any, inputs: Inputs) -> Forward:
    return lambda: liger.liger_rms_norm(inputs["x"], inputs["weight"], EPS)


def _add_rms_norm(liger: Any, inputs: Inputs) -> Forward:
    """Returns Liger's fused add and RMSNorm, which has no bias and no dropout."""
    inputs["bias"] = inputs["bias"].detach()
    x, residual, weight = inputs["x"], inputs["residual"], inputs["weight"]
    return lambda: liger.liger_fused_add_rms_norm(x, residual, weight, EPS)


def _gated(function: str) -> Callable[[Any, Inputs], Forward]:
    def gated(liger: Any, inputs: Inputs) -> Forward:
        """Returns Liger's gate, with no bias and each half apart, so that nothing is copied."""
        inputs["x"], inputs["bias"] = inputs["x"].detach(), torch.zeros_like(inputs["bias"])
        inputs["a"], inputs["b"] = a, b = [_leaf(half) for half in inputs["x"].chunk(2, -1)]
        return lambda: getattr(liger, function)(a, b)

    return gated


def _cross_entropy(liger: Any, inputs: Inputs) -> Forward:
    """Returns Liger's mean cross entropy.

    Its forward overwrites the logits with their gradient, which backward only passes on.
    """
    logits, target = inputs["x"], inputs["target"].flatten()
    return lambda: liger.liger_cross_entropy(
        logits.flatten(0, -2), target, label_smoothing=LABEL_SMOOTHING
    )


def _linear_cross_entropy(liger: Any, inputs: Inputs) -> Forward:
    """Returns Liger's mean loss in three products, with no mask, summed in fp32 as ours is."""
    inputs["weights"] = torch.ones_like(inputs["weights"])
    x, weight, target = inputs["x"], inputs["weight"], inputs["target"].flatten()
    options = {"label_smoothing": LABEL_SMOOTHING, "accum_dtype": torch.float32}
    return lambda: liger.liger_fused_linear_cross_entropy(
        x.flatten(0, -2), weight, target, **options
    )


def _rotary(liger: Any, inputs: Inputs) -> Forward:
    """Returns Liger's rotary embedding, and changes the inputs to suit it.

    Liger rotates Q and K together, in place, and a head's two halves by the same angles.
    """
    both = (inputs["x"], inputs["k"]) if "k" in inputs else inputs["x"].chunk(2, 1)
    inputs["x"], inputs["k"] = q, k = [_leaf(tensor) for tensor in both]
    for name in ("cos", "sin"):
        inputs[name] = inputs[name].chunk(2, -1)[0].repeat(1, 1, 1, 2)
    cos, sin = (inputs[name].view(1, len(q), -1) for name in ("cos", "sin"))

    def forward() -> tuple[Tensor, ...]:
        # Its axes are batch, head, position and feature, with a position's heads side by side.
        views = (tensor.flatten(1, 2)[None].transpose(1, 2) for tensor in (q, k))
        return tuple(tensor.transpose(1, 2) for tensor in liger.liger_rope(*views, cos, sin))

    return forward


# Its linear loss cuts its chunks by the ratio of features to words, so the few features of the
# workload in four products would give it one token a chunk.
CALLS: dict[str, Callable[[Any, Inputs], Forward]] = {
    "plain_softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "bias_dropout_add_rms_norm": _add_rms_norm,
    "swiglu": _gated("liger_swiglu"),
    "gated_gelu_tanh": _gated("liger_geglu"),
    "cross_entropy": _cross_entropy,
    "linear_cross_entropy_promised": _linear_cross_entropy,
    "rotary": _rotary,
    "rotary_qk": _rotary,
}
