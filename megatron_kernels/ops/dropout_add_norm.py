"""Bias-dropout-add and the norm that follows it, in one kernel from norm.h and dropout_add.h."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.ops.dropout_add import (
    SINK_FIELDS,
    SOURCE_FIELDS,
    DropoutAddBackward,
    DropoutAddForward,
    prepare,
)
from megatron_kernels.ops.norm import AFFINE_FIELDS, NormBackward, NormForward, default_rms_eps
from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.arguments import address, check_like, in_one_dtype, parameter_dtype
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


def bias_dropout_add_layer_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    p: float = 0.0,
    training: bool = True,
    *,
    weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(total)` over the last axis, and `total`, which is `bias_dropout_add`'s result."""
    residual, p, seed = prepare(x, residual, p, training)
    bias, weight, norm_bias = in_one_dtype(bias, weight, norm_bias)
    return dropout_add_norm_forward(
        x, bias, residual, weight, norm_bias, eps, False, zero_centered, out_dtype, p, seed
    )[:2]


def bias_dropout_add_rms_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    p: float = 0.0,
    training: bool = True,
    *,
    weight: Tensor | None = None,
    eps: float | None = None,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(total)` over the last axis, and `total`, which is `bias_dropout_add`'s result."""
    residual, p, seed = prepare(x, residual, p, training)
    bias, weight = in_one_dtype(bias, weight)
    eps = default_rms_eps(residual) if eps is None else eps
    return dropout_add_norm_forward(
        x, bias, residual, weight, None, eps, True, zero_centered, out_dtype, p, seed
    )[:2]


_FORWARD = Kernel(
    "dropout_add_norm_forward",
    "common/dropout_add.h",
    "NormForward<DropoutAddSource<{0}, {1}, {2}>, {1}, {3}, {S}, {4}>",
    f"{SOURCE_FIELDS} {AFFINE_FIELDS} PPPf",
    "rms",
)
_BACKWARD = Kernel(
    "dropout_add_norm_backward",
    "common/dropout_add.h",
    "NormBackward<DropoutAddSink<{0}, {2}>, {2}, {1}, {3}, {S}, {4}, false>",
    f"{SINK_FIELDS} {AFFINE_FIELDS} Pq Pq PP",
    "rms",
)


class DropoutAddNormForward(NamedTuple):
    x: Tensor
    bias: Tensor | None
    residual: Tensor
    weight: Tensor | None
    norm_bias: Tensor | None
    eps: float
    rms: bool
    zero_centered: bool
    out_dtype: torch.dtype | None
    p: float
    seed: Tensor | None

    differentiable = 2  # type: ignore[misc]

    def add(self) -> DropoutAddForward:
        return DropoutAddForward(self.x, self.bias, self.residual, self.p, self.seed)

    def norm(self) -> NormForward:
        """With the residual standing in for the total, whose shape and dtype it has."""
        return NormForward(*self[2:9])

    def check(self) -> None:
        self.add().check()
        _check_parameters(self.x, self.bias, self.weight, self.norm_bias)
        self.norm().check()

    def outputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        y, mean, rstd = self.norm().outputs()
        return y, self.add().outputs(), mean, rstd

    def launch(self, launch: Launch, y: Tensor, total: Tensor, mean: Tensor, rstd: Tensor) -> None:
        x, cols = self.x, y.shape[-1]
        parameters = parameter_dtype(x.dtype, self.bias, self.weight, self.norm_bias)
        launch.run(
            _FORWARD,
            "add_norm",
            (x.dtype, parameters, total.dtype, y.dtype, self.rms),
            rstd.numel(),
            cols,
            *self.add().source_fields(launch, total),
            *self.norm().affine_fields(launch, cols),
            launch.rows(y),
            mean.data_ptr(),
            rstd.data_ptr(),
            self.eps,
        )

    def formula(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        total = self.add().formula().to(self.residual.dtype)
        y, mean, rstd = self.norm()._replace(x=total).formula()
        return y, total, mean, rstd

    def save(self, ctx: Any, y: Tensor, total: Tensor, mean: Tensor, rstd: Tensor) -> None:
        ctx.settings = (self.rms, self.zero_centered, self.p, self.x.dtype)
        ctx.y_dtype = y.dtype
        ctx.save_for_backward(total, mean, rstd, self.weight, self.norm_bias, self.bias, self.seed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        if dy is None:
            dy = torch.zeros_like(saved[0], dtype=ctx.y_dtype)
        call = DropoutAddNormBackward(dy, dtotal, *saved, *ctx.settings)
        dresidual, dx, dbias, dweight, dnorm_bias = dropout_add_norm_backward(*call)
        return dresidual if call.add().dx_is_dtotal else dx, dbias, dresidual, dweight, dnorm_bias


class DropoutAddNormBackward(NamedTuple):
    dy: Tensor
    dtotal: Tensor | None
    total: Tensor
    mean: Tensor
    rstd: Tensor
    weight: Tensor | None
    norm_bias: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    rms: bool
    zero_centered: bool
    p: float
    dx_dtype: torch.dtype

    def add(self) -> DropoutAddBackward:
        """With the total standing in for its gradient."""
        return DropoutAddBackward(self.total, self.bias, self.seed, self.p, self.dx_dtype)

    def norm(self) -> NormBackward:
        options = (0.0, self.rms, self.zero_centered, False, self.total.dtype)
        return NormBackward(self.dy, *self[2:7], *options)

    def check(self) -> None:
        self.add().check()
        _check_parameters(self.total, self.bias, self.weight, self.norm_bias)
        self.norm().check()
        check_like("dtotal", self.dtotal, self.total.shape, self.total.dtype)

    def outputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        dresidual, dweight, dnorm_bias = self.norm().outputs()
        return dresidual, *self.add().outputs(), dweight, dnorm_bias

    def launch(self, launch: Launch, dresidual: Tensor, dx: Tensor, *sums: Tensor) -> None:
        norm, cols = self.norm(), dresidual.shape[-1]
        parameters = parameter_dtype(dx.dtype, self.bias, self.weight, self.norm_bias)
        launch.run(
            _BACKWARD,
            "add_norm_backward",
            (dx.dtype, parameters, dresidual.dtype, self.dy.dtype, self.rms),
            self.rstd.numel(),
            cols,
            *launch.matrix(self.dtotal, cols),
            launch.rows(dresidual),
            launch.rows(dx if dx.numel() else None),
            *dropout.fields(launch, self.p, self.seed),
            *norm.fields(launch, cols),
            sums=(address(sums[0]), *norm.sums(*sums[1:])),
        )

    def formula(self) -> tuple[Tensor | None, ...]:
        dresidual, dweight, dnorm_bias = self.norm().formula()
        if self.dtotal is not None:
            dresidual = dresidual + self.dtotal.reshape(dresidual.shape)
        return dresidual, *self.add().gradients(dresidual), dweight, dnorm_bias


def _check_parameters(
    x: Tensor, bias: Tensor | None, weight: Tensor | None, norm_bias: Tensor | None
) -> None:
    shape = x.shape[-1:]
    check_like("weight", weight, shape)
    check_like("norm_bias", norm_bias, shape)
    dtype = parameter_dtype(x.dtype, bias, weight, norm_bias)
    check_like("weight", weight, shape, dtype)
    check_like("norm_bias", norm_bias, shape, dtype)


dropout_add_norm_forward = define(DropoutAddNormForward)
dropout_add_norm_backward = define(DropoutAddNormBackward)
