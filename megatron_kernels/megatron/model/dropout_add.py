"""Bias, dropout and residual in one kernel, in place of the fork's TorchScript functions."""

from functools import partial
from types import ModuleType

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.patching import Edit, Patch

TRAINING, INFERENCE = "bias_dropout_add_fused_train", "bias_dropout_add_fused_inference"


def with_row_bias(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns terms with the same sum, whose bias is the one row that a kernel takes, or None."""
    if bias is None or bias.shape == x.shape[-1:]:
        return x, bias
    row = bias._base
    if row is not None and row.shape == x.shape[-1:] and row.requires_grad == bias.requires_grad:
        leading = zip(bias.shape[:-1], bias.stride()[:-1], strict=True)
        repeats = all(size == 1 or stride == 0 for size, stride in leading)
        if repeats and bias.shape[-1:] == row.shape and bias.stride(-1) == row.stride(0):
            return x, row  # the layer had expanded this row
    return x + bias, None  # a mixture of experts has a different bias for each token


def dropout_add(
    training: bool, x: Tensor, bias: Tensor | None, residual: Tensor, prob: float
) -> Tensor:
    return mk.bias_dropout_add(*with_row_bias(x, bias), residual, prob, training)


def _plan(transformer: ModuleType) -> list[Edit]:
    patching.expect_known(transformer, "bias_dropout_add", TRAINING, INFERENCE)
    return [
        plain.substitute("dropout-add", transformer, name, partial(dropout_add, name == TRAINING))
        for name in (TRAINING, INFERENCE)
    ]


def plan_forks_warm_up(initialize: ModuleType) -> list[Edit]:
    """Gives the fork's warm-up its own dropout back.

    The warm-up draws random numbers before the weights are drawn, and a seed must give the same
    weights with and without our kernels.
    """
    original = getattr(vars(initialize).get(TRAINING), "__wrapped__", None)
    applied = "dropout-add" in patching.record.applied
    return [Edit(initialize, TRAINING, original)] if original and applied else []


PATCHES = (
    Patch("dropout-add", "megatron.model.transformer", _plan),
    Patch("dropout-add", "megatron.initialize", plan_forks_warm_up),
)
