"""Bias, dropout and residual in one kernel."""

import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions.fusion import Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit

_TRAINING, _INFERENCE = "bias_dropout_add_fused_train", "bias_dropout_add_fused_inference"


class _Upcoming(threading.local):
    """What a layer's next sums call in place of `mk.bias_dropout_add`; see dropout_add_norm.py."""

    calls: tuple[Callable[..., Tensor] | None, ...] = ()


upcoming = _Upcoming()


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
    call = upcoming.calls[0] if upcoming.calls else None
    upcoming.calls = upcoming.calls[1:]
    return (call or mk.bias_dropout_add)(x, bias, residual, prob, training)


def _defer_mlp_bias(mlp_class: Any, layer: Any) -> None:
    """deepspeedai's MLP adds its last bias itself, though the layer is ready to take it."""
    if layer.bias_dropout_fusion and type(layer.mlp) is mlp_class:
        layer.mlp.dense_4h_to_h.skip_bias_add = True


def _plan_dropout_add(transformer: ModuleType) -> list[Edit]:
    patching.expect_known(transformer, "bias_dropout_add", _TRAINING, _INFERENCE)
    edits = [
        patching.wrap(transformer, _TRAINING, lambda _, *terms: _dropout_add(True, *terms)),
        patching.wrap(transformer, _INFERENCE, lambda _, *terms: _dropout_add(False, *terms)),
    ]
    # An edit to either could use the MLP's output before the bias has been added.
    if patching.is_known(transformer, "ParallelMLP.forward", "ParallelTransformerLayer.forward"):
        defer = partial(_defer_mlp_bias, transformer.ParallelMLP)
        edits.append(patching.after_init(transformer.ParallelTransformerLayer, defer))
    return edits


def _plan_forks_warm_up(initialize: ModuleType) -> list[Edit]:
    """The fork's warm-up draws random numbers before the weights are drawn.

    It keeps its own dropout, so that a seed gives the same weights with and without our kernels.
    """
    original = getattr(vars(initialize).get(_TRAINING), "__wrapped__", None)
    applied = "dropout-add" in patching.record.applied
    return [Edit(initialize, _TRAINING, original)] if original and applied else []


def _plan_core(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, "_bias_dropout_add_func", _TRAINING, _INFERENCE)

    def fused(
        training: bool,
        original: Callable[..., Tensor],
        x_with_bias: tuple[Tensor, Tensor | None],
        residual: Tensor,
        prob: float,
    ) -> Tensor:
        x, bias = x_with_bias
        if x.dtype != residual.dtype:
            # Which of the two the sum has depends on the version.
            patching.warn("dropout-add is not fused where the residual has another dtype")
            return original(x_with_bias, residual, prob)
        return _dropout_add(training, x, bias, residual, prob)

    return [
        patching.wrap(module, _TRAINING, partial(fused, True)),
        patching.wrap(module, _INFERENCE, partial(fused, False)),
    ]


def warm_up_terms(run: Run) -> tuple[Tensor, Tensor | None, Tensor, float, bool]:
    hidden = run.args.hidden_size
    residual = run.rows(hidden, run.residual_dtype)
    return run.rows(hidden), run.bias(hidden), residual, run.args.hidden_dropout, run.training


def _warm_up(run: Run) -> Calls:
    yield mk.bias_dropout_add(*warm_up_terms(run))


DROPOUT_ADD = Fusion(
    "dropout-add",
    {"megatron.model.transformer": _plan_dropout_add, "megatron.initialize": _plan_forks_warm_up},
    {"megatron.core.fusions.fused_bias_dropout": _plan_core},
    obstacle=lambda run: run.fpdt or run.switched_off("bias_dropout_fusion"),
    warm_up=_warm_up,
)
