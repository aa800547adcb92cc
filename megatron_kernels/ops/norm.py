"""LayerNorm and RMSNorm."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.kernels import norm as kernels
from megatron_kernels.runtime.arguments import (
    check_dtype,
    check_like,
    check_range,
    check_rows,
    check_tensor,
    empty_like,
    gradient_for,
    in_one_dtype,
    parameter_dtype,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define
from megatron_kernels.runtime.structs import Pointer

_LEAST_WEIGHT = 1e-6  # as in norm.h


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    """`F.layer_norm`, for any mix of dtypes.

    `zero_centered` multiplies by 1 + weight. `memory_efficient` saves the output for backward
    instead of the input, and loses accuracy where the weight is small beside the bias.
    """
    axes = _count_axes(x, normalized_shape)
    if isinstance(weight, Tensor) and isinstance(bias, Tensor) and weight.dtype != bias.dtype:
        weight, bias = in_one_dtype(weight=weight, bias=bias)
    rms = False
    y, _mean, _rstd = norm_forward(
        x, weight, bias, eps, rms, zero_centered, out_dtype, axes, memory_efficient
    )
    return y


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    zero_centered: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    """`F.rms_norm`, with the options of `layer_norm`."""
    axes = _count_axes(x, normalized_shape)
    eps = default_rms_eps(x) if eps is None else eps
    bias, rms = None, True
    y, _mean, _rstd = norm_forward(
        x, weight, bias, eps, rms, zero_centered, out_dtype, axes, memory_efficient
    )
    return y


def default_rms_eps(x: Tensor) -> float:
    return torch.finfo(working_dtype(x.dtype)).eps


def _count_axes(x: Tensor, normalized_shape: int | Sequence[int]) -> int:
    check_tensor("x", x)
    if isinstance(normalized_shape, (tuple, list)):
        shape = tuple(normalized_shape)
    elif isinstance(normalized_shape, (int, numbers.Integral, torch.SymInt)):
        shape = (normalized_shape,)
    else:
        kind = type(normalized_shape).__name__
        raise TypeError(f"normalized_shape must be a size or a sequence of sizes, not {kind}")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape is {list(shape)}, but must be the last one or more sizes of x, "
            f"whose shape is {list(x.shape)}"
        )
    return len(shape)


class NormForward(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool
    zero_centered: bool
    out_dtype: torch.dtype | None
    axes: int = 1  # the last so many are normalised
    memory_efficient: bool = False

    def check(self) -> None:
        check_range("axes", self.axes, 1)
        check_rows("x", self.x, self.axes)
        shape = self.x.shape[-self.axes :]
        check_like("weight", self.weight, shape)
        check_like("bias", self.bias, shape, None if self.weight is None else self.weight.dtype)
        check_range("eps", self.eps, 0)
        if self.out_dtype is not None:
            check_dtype("out_dtype", self.out_dtype)
        if self.rms and self.bias is not None:
            raise ValueError("bias must be None for RMSNorm")

    def outputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Allocates y, each row's mean (empty for RMSNorm) and its 1 / standard deviation."""
        x = self.x
        rstd = x.new_empty(math.prod(x.shape[: -self.axes]), dtype=working_dtype(x.dtype))
        mean = rstd.new_empty(0) if self.rms else torch.empty_like(rstd)
        return empty_like(x, self.out_dtype), mean, rstd

    def launch(self, launch: Launch, y: Tensor, mean: Tensor, rstd: Tensor) -> None:
        x, rows = self.x, rstd.numel()
        cols = x.numel() // rows
        parameters = parameter_dtype(x.dtype, self.weight, self.bias)
        choices = kernels.ForwardChoices(x=x.dtype, parameters=parameters, y=y.dtype, rms=self.rms)
        params = kernels.ForwardParams(
            source=kernels.PlainSource(launch.matrix(x, cols)),
            affine=self.affine_params(launch, cols),
            y=launch.rows(y),
            mean=launch.values(mean),
            rstd=launch.values(rstd),
            eps=self.eps,
        )
        launch.run(kernels.FORWARD, choices, params, table="norm", rows=rows, cols=cols)

    def affine_params(self, launch: Launch, cols: int) -> kernels.Affine:
        return kernels.Affine(
            weight=launch.columns(self.weight),
            bias=launch.columns(self.bias),
            weight_offset=1.0 if self.zero_centered or self.weight is None else 0.0,
            inverse_cols=1 / cols,
        )

    def formula(self) -> tuple[Tensor, Tensor | None, Tensor]:
        x, mean = self.as_matrix(self.x), None
        if not self.rms:
            guess = x.mean(1, keepdim=True)
            error = (x - guess).mean(1, keepdim=True)
            x, mean = x - guess - error, guess + error
        rstd = (x.square().mean(1, keepdim=True) + self.eps).rsqrt()
        weight, bias = self.affine()
        return x * rstd * weight + bias, mean, rstd

    def as_matrix(self, tensor: Tensor) -> Tensor:
        cols = math.prod(self.x.shape[-self.axes :])
        return tensor.reshape(-1, cols).to(working_dtype(self.x.dtype))

    def affine(self) -> tuple[Tensor, Tensor]:
        one = self.x.new_ones(1, dtype=working_dtype(self.x.dtype))
        weight = one if self.weight is None else self.as_matrix(self.weight) + self.zero_centered
        return weight, 0 * one if self.bias is None else self.as_matrix(self.bias)

    def save(self, ctx: Any, y: Tensor, mean: Tensor, rstd: Tensor) -> None:
        from_output = self.memory_efficient
        ctx.options = (self.eps, self.rms, self.zero_centered, from_output, self.x.dtype, self.axes)
        kept_mean = None if self.rms or from_output else mean
        ctx.save_for_backward(y if from_output else self.x, kept_mean, rstd, self.weight, self.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        saved, mean, rstd, weight, bias = ctx.saved_tensors
        eps, rms, zero_centered, from_output, x_dtype, axes = ctx.options
        return norm_backward(
            dy, saved, mean, rstd, weight, bias, eps, rms, zero_centered, from_output, x_dtype, axes
        )


class NormBackward(NamedTuple):
    dy: Tensor
    saved: Tensor  # x, or y if `from_output` is set
    mean: Tensor | None
    rstd: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool
    zero_centered: bool
    from_output: bool
    dx_dtype: torch.dtype
    axes: int = 1

    def like_forward(self) -> NormForward:
        return NormForward(
            x=self.saved,
            weight=self.weight,
            bias=self.bias,
            eps=self.eps,
            rms=self.rms,
            zero_centered=self.zero_centered,
            out_dtype=None,
            axes=self.axes,
        )

    def check(self) -> None:
        self.like_forward().check()
        check_dtype("dx_dtype", self.dx_dtype)
        check_like("dy", self.dy, self.saved.shape)
        per_row = (math.prod(self.saved.shape[: -self.axes]),)
        check_like("rstd", self.rstd, per_row, working_dtype(self.dx_dtype))
        if not self.rms and not self.from_output:
            if self.mean is None:
                raise ValueError("mean is None, but LayerNorm's backward from x needs it")
            check_like("mean", self.mean, per_row, self.rstd.dtype)

    def outputs(self) -> tuple[Tensor, Tensor, Tensor]:
        dx = empty_like(self.dy, self.dx_dtype)
        return dx, gradient_for(self.weight, dx), gradient_for(self.bias, dx)

    def launch(self, launch: Launch, dx: Tensor, dweight: Tensor, dbias: Tensor) -> None:
        rows = self.rstd.numel()
        cols = dx.numel() // rows
        choices = kernels.BackwardChoices(
            dx=dx.dtype,
            saved=self.saved.dtype,
            parameters=parameter_dtype(dx.dtype, self.weight, self.bias),
            dy=self.dy.dtype,
            rms=self.rms,
            from_output=self.from_output,
        )
        params = kernels.BackwardParams(
            sink=kernels.PlainSink(launch.rows(dx)),
            affine=self.like_forward().affine_params(launch, cols),
            dy=launch.matrix(self.dy, cols),
            saved=launch.matrix(self.saved, cols),
            mean=launch.values(self.mean),
            rstd=launch.values(self.rstd),
        )
        table = "norm_backward_from_output" if self.from_output else "norm_backward"
        sums = self.sums(launch, dweight, dbias)
        launch.run(kernels.BACKWARD, choices, params, table=table, rows=rows, cols=cols, sums=sums)

    def sums(self, launch: Launch, dweight: Tensor, dbias: Tensor) -> list[Pointer]:
        return [launch.total(dweight)] if self.rms else [launch.total(dweight), launch.total(dbias)]

    def formula(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        forward = self.like_forward()._replace(x=self.saved.to(self.rstd.dtype))
        saved, dy, rstd = forward.as_matrix(forward.x), forward.as_matrix(self.dy), self.rstd
        weight, bias = forward.affine()
        if self.from_output:
            unit = (saved - bias) * weight.reciprocal().masked_fill(weight.abs() < _LEAST_WEIGHT, 0)
        elif self.rms or self.mean is None:
            unit = saved * rstd[:, None]
        else:
            unit = (saved - self.mean[:, None]) * rstd[:, None]
        g = dy * weight
        dx = g - unit * (g * unit).mean(1, keepdim=True)
        if not self.rms:
            dx = dx - g.mean(1, keepdim=True)
        dweight = None if self.weight is None else (dy * unit).sum(0)
        return dx * rstd[:, None], dweight, None if self.bias is None else dy.sum(0)


norm_forward = define(NormForward)
norm_backward = define(NormBackward)
