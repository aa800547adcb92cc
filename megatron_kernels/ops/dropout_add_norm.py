"""Bias-dropout-add and the norm that follows it, in one kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.kernels import dropout_add as kernels
from megatron_kernels.ops.dropout_add import (
    DropoutAddBackward,
    DropoutAddForward,
    passes_through,
    prepare,
)
from megatron_kernels.ops.norm import NormBackward, NormForward, default_rms_eps
from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.arguments import check_like, in_one_dtype, parameter_dtype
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
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(total)` over the last axis, and `total`, which is `bias_dropout_add`'s result."""
    residual, p, seed = prepare(x, residual, p, training)
    bias, weight, norm_bias = in_one_dtype(bias=bias, weight=weight, norm_bias=norm_bias)
    rms = False
    y, total, _mean, _rstd = dropout_add_norm_forward(
        x,
        bias,
        residual,
        weight,
        norm_bias,
        eps,
        rms,
        zero_centered,
        out_dtype,
        p,
        seed,
        memory_efficient,
    )
    return y, total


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
    bias, weight = in_one_dtype(bias=bias, weight=weight)
    eps = default_rms_eps(residual) if eps is None else eps
    norm_bias, rms = None, True
    y, total, _mean, _rstd = dropout_add_norm_forward(
        x, bias, residual, weight, norm_bias, eps, rms, zero_centered, out_dtype, p, seed
    )
    return y, total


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
    memory_efficient: bool = False

    def add(self) -> DropoutAddForward:
        return DropoutAddForward(self.x, self.bias, self.residual, self.p, self.seed)

    def norm(self) -> NormForward:
        """Returns the norm's part of the call, with the residual standing in for the total."""
        return NormForward(
            x=self.residual,
            weight=self.weight,
            bias=self.norm_bias,
            eps=self.eps,
            rms=self.rms,
            zero_centered=self.zero_centered,
            out_dtype=self.out_dtype,
        )

    def check(self) -> None:
        self.add().check()
        _check_parameters(self.x, self.bias, self.weight, self.norm_bias)
        self.norm().check()

    def outputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        y, mean, rstd = self.norm().outputs()
        return y, self.add().outputs(), mean, rstd

    def launch(self, launch: Launch, y: Tensor, total: Tensor, mean: Tensor, rstd: Tensor) -> None:
        rows, cols = rstd.numel(), y.shape[-1]
        choices = kernels.NormChoices(
            x=self.x.dtype,
            parameters=parameter_dtype(self.x.dtype, self.bias, self.weight, self.norm_bias),
            total=total.dtype,
            y=y.dtype,
            rms=self.rms,
        )
        params = kernels.NormForwardParams(
            source=self.add().source(launch, total),
            affine=self.norm().affine_params(launch, cols),
            y=launch.rows(y),
            mean=launch.values(mean),
            rstd=launch.values(rstd),
            eps=self.eps,
        )
        launch.run(kernels.NORM_FORWARD, choices, params, table="add_norm", rows=rows, cols=cols)

    def formula(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        total = self.add().formula().to(self.residual.dtype)
        y, mean, rstd = self.norm()._replace(x=total).formula()
        return y, total, mean, rstd

    def save(self, ctx: Any, y: Tensor, total: Tensor, mean: Tensor, rstd: Tensor) -> None:
        ctx.options = (self.rms, self.zero_centered, self.p, self.x.dtype, y.dtype)
        ctx.total_dtype = total.dtype if self.memory_efficient else None
        saved = y if self.memory_efficient else total
        ctx.save_for_backward(saved, mean, rstd, self.weight, self.norm_bias, self.bias, self.seed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor, ...]:
        saved, mean, rstd, weight, norm_bias, bias, seed = ctx.saved_tensors
        rms, centered, p, x_dtype, y_dtype = ctx.options
        if dy is None:
            dy = torch.zeros_like(saved, dtype=y_dtype)
        dresidual, dx, dbias, dweight, dnorm_bias = dropout_add_norm_backward(
            dy,
            dtotal,
            saved,
            mean,
            rstd,
            weight,
            norm_bias,
            bias,
            seed,
            rms,
            centered,
            p,
            x_dtype,
            ctx.total_dtype,
        )
        if passes_through(seed, x_dtype, dresidual.dtype):
            dx = dresidual
        return dx, dbias, dresidual, dweight, dnorm_bias


class DropoutAddNormBackward(NamedTuple):
    dy: Tensor
    dtotal: Tensor | None
    total: Tensor  # y instead, if `total_dtype` is given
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
    total_dtype: torch.dtype | None = None

    @property
    def from_output(self) -> bool:
        return self.total_dtype is not None

    def add(self) -> DropoutAddBackward:
        """Returns the dropout-add part of the call, with a stand-in for the total's gradient."""
        like_total = self.total
        if self.total_dtype not in (None, like_total.dtype):
            like_total = like_total.new_empty((), dtype=self.total_dtype).expand(like_total.shape)
        return DropoutAddBackward(like_total, self.bias, self.seed, self.p, self.dx_dtype)

    def norm(self) -> NormBackward:
        return NormBackward(
            dy=self.dy,
            saved=self.total,
            mean=self.mean,
            rstd=self.rstd,
            weight=self.weight,
            bias=self.norm_bias,
            eps=0.0,  # backward has rstd instead
            rms=self.rms,
            zero_centered=self.zero_centered,
            from_output=self.from_output,
            dx_dtype=self.total_dtype or self.total.dtype,
        )

    def check(self) -> None:
        self.add().check()
        _check_parameters(self.total, self.bias, self.weight, self.norm_bias)
        self.norm().check()
        if self.from_output:
            check_like("dy", self.dy, self.total.shape, self.total.dtype)
        check_like("dtotal", self.dtotal, self.total.shape, self.norm().dx_dtype)

    def outputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        dresidual, dweight, dnorm_bias = self.norm().outputs()
        dx, dbias = self.add().outputs()
        return dresidual, dx, dbias, dweight, dnorm_bias

    def launch(
        self,
        launch: Launch,
        dresidual: Tensor,
        dx: Tensor,
        dbias: Tensor,
        dweight: Tensor,
        dnorm_bias: Tensor,
    ) -> None:
        norm, cols = self.norm(), dresidual.shape[-1]
        choices = kernels.NormBackwardChoices(
            x=dx.dtype,
            parameters=parameter_dtype(dx.dtype, self.bias, self.weight, self.norm_bias),
            total=dresidual.dtype,
            y=self.dy.dtype,
            rms=self.rms,
            from_output=self.from_output,
        )
        params = kernels.NormBackwardParams(
            sink=kernels.Sink(
                dtotal=launch.matrix(self.dtotal, cols),
                dresidual=launch.rows(dresidual),
                dx=launch.rows(dx if dx.numel() else None),
                dropout=dropout.params(launch, self.p, self.seed),
            ),
            affine=norm.like_forward().affine_params(launch, cols),
            dy=launch.matrix(self.dy, cols),
            saved=launch.matrix(self.total, cols),
            mean=launch.values(self.mean),
            rstd=launch.values(self.rstd),
        )
        launch.run(
            kernels.NORM_BACKWARD,
            choices,
            params,
            table="add_norm_backward_from_output" if self.from_output else "add_norm_backward",
            rows=self.rstd.numel(),
            cols=cols,
            sums=[launch.total(dbias), *norm.sums(launch, dweight, dnorm_bias)],
        )

    def formula(self) -> tuple[Tensor | None, ...]:
        dresidual, dweight, dnorm_bias = self.norm().formula()
        if self.dtotal is not None:
            dresidual = dresidual + self.dtotal.reshape(dresidual.shape)
        dx, dbias = self.add().gradients(dresidual)
        return dresidual, dx, dbias, dweight, dnorm_bias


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
