"""Bias, dropout and residual in one kernel; after attention, the norm that follows too."""

import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import norms
from megatron_kernels.megatron.patching import Edit, Patch

_TRAINING, _INFERENCE = "bias_dropout_add_fused_train", "bias_dropout_add_fused_inference"


class _NextNorm(threading.local):
    """The norm that will be given the next sum, if it is known."""

    norm: Any = None


_next = _NextNorm()


def _row_of(bias: Tensor) -> Tensor | None:
    """The vector that `bias` is an expansion of, so that the kernel can sum its gradient."""
    base = bias._base
    if base is None or base.shape != bias.shape[-1:] or base.requires_grad != bias.requires_grad:
        return None
    leading = zip(bias.shape[:-1], bias.stride()[:-1], strict=True)
    repeats = all(size == 1 or stride == 0 for size, stride in leading)
    return base if repeats and bias.stride(-1) == base.stride(0) else None


def _dropout_add(
    training: bool, x: Tensor, bias: Tensor | None, residual: Tensor, prob: float
) -> Tensor:
    if bias is not None and bias.dim() != 1:
        row = _row_of(bias)
        # A mixture of experts has a different bias for each token.
        x, bias = (x + bias, None) if row is None else (x, row)
    norm, _next.norm = _next.norm, None
    if norm is None:
        return mk.bias_dropout_add(x, bias, residual, prob, training)
    arguments = x, bias, residual, prob, training
    options = {"weight": norm.weight, **norms.options(norm)}
    if (norm_bias := getattr(norm, "bias", None)) is None:
        normed, total = mk.bias_dropout_add_rms_norm(*arguments, **options)
    else:
        normed, total = mk.bias_dropout_add_layer_norm(*arguments, norm_bias=norm_bias, **options)
    norms.precomputed.entry = norm, total, normed
    return total


def _defer_mlp_bias(mlp_class: Any, layer: Any) -> None:
    """deepspeedai's MLP adds its last bias itself, though the layer is ready to take it."""
    if layer.bias_dropout_fusion and type(layer.mlp) is mlp_class:
        layer.mlp.dense_4h_to_h.skip_bias_add = True


def _plan_dropout_add(transformer: ModuleType) -> list[Edit]:
    layer = transformer.ParallelTransformerLayer
    patching.expect_parameters(transformer.bias_dropout_add, "x, bias, residual, prob, training")
    patching.expect(transformer.bias_dropout_add, "dropout(", "out = residual + out")
    patching.expect(layer.forward, "mlp_output, mlp_bias = self.mlp(", "mlp_bias.expand_as(")
    return [
        patching.wrap(transformer, _TRAINING, lambda _, *terms: _dropout_add(True, *terms)),
        patching.wrap(transformer, _INFERENCE, lambda _, *terms: _dropout_add(False, *terms)),
        patching.after_init(layer, partial(_defer_mlp_bias, transformer.ParallelMLP)),
    ]


def _plan_warm_up(initialize: ModuleType) -> list[Edit]:
    """The fork's warm-up draws random numbers before the weights are drawn.

    It keeps its own dropout, so that a seed gives the same weights with and without our kernels.
    """
    original = getattr(vars(initialize).get(_TRAINING), "__wrapped__", None)
    applied = "dropout-add" in patching.record.applied
    return [Edit(initialize, _TRAINING, original)] if original and applied else []


def _announce_norm(original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    norm = layer.post_attention_layernorm
    # ZeRO-3 gathers a parameter only for its own module's forward.
    _next.norm = norm if norms.is_plain(norm) and not hasattr(norm.weight, "ds_id") else None
    try:
        return original(layer, *args, **kwargs)
    finally:
        _next.norm = norms.precomputed.entry = None


def _plan_with_norm(transformer: ModuleType) -> list[Edit]:
    if not {"norm", "dropout-add"} <= patching.record.applied - set(patching.record.refused):
        return []
    layer = transformer.ParallelTransformerLayer
    patching.expect(
        layer.forward,
        "layernorm_input = bias_dropout_add_func(attention_output,",
        "self.post_attention_layernorm(layernorm_input)",
    )
    return [patching.wrap(layer, "forward", _announce_norm)]


PATCHES = (
    Patch("dropout-add", "megatron.model.transformer", _plan_dropout_add),
    Patch("dropout-add", "megatron.initialize", _plan_warm_up),
    Patch("dropout-add-norm", "megatron.model.transformer", _plan_with_norm),
)
