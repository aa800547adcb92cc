"""Bias, dropout and a residual connection."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.kernels import dropout_add as kernels
from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.arguments import (
    check_dtype,
    check_like,
    check_range,
    check_rows,
    check_tensor,
    converted,
    empty_like,
    gradient_for,
    parameter_dtype,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define
from megatron_kernels.runtime.structs import NULL


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float = 0.0, training: bool = True
) -> Tensor:
    """`residual + F.dropout(x + bias, p, training)`, in the wider dtype of x and the residual."""
    residual, p, seed = prepare(x, residual, p, training)
    return dropout_add_forward(x, bias, residual, p, seed)


def prepare(
    x: Tensor, residual: Tensor, p: float, training: bool
) -> tuple[Tensor, float, Tensor | None]:
    """Checks the arguments.

    Returns the residual in the sum's dtype, the rate in force and a seed.
    """
    check_tensor("x", x)
    check_tensor("residual", residual)
    check_range("p", p, 0, 1)
    if not isinstance(training, int):
        raise TypeError(f"training must be True or False, not {type(training).__name__}")
    if residual.dtype != x.dtype:
        check_dtype("x", x.dtype)
        check_dtype("residual", residual.dtype)
        residual = converted("residual", residual, torch.promote_types(x.dtype, residual.dtype))
    p = p if training else 0.0
    return residual, p, dropout.draw_seed("p", p, x.device)


class DropoutAddForward(NamedTuple):
    x: Tensor
    bias: Tensor | None
    residual: Tensor
    p: float
    seed: Tensor | None

    def check(self) -> None:
        check_rows("x", self.x)
        check_like("bias", self.bias, self.x.shape[-1:])
        check_like("residual", self.residual, self.x.shape)
        dropout.check(self.p, self.seed)

    def outputs(self) -> Tensor:
        return empty_like(self.residual)

    def launch(self, launch: Launch, total: Tensor) -> None:
        x, cols = self.x, total.shape[-1]
        parameters = parameter_dtype(x.dtype, self.bias)
        launch.run(
            kernels.FORWARD,
            kernels.Choices(x=x.dtype, parameters=parameters, total=total.dtype),
            kernels.ForwardParams(self.source(launch, total)),
            table="two_inputs",
            rows=total.numel() // cols,
            cols=cols,
        )

    def source(self, launch: Launch, total: Tensor) -> kernels.Source:
        cols = total.shape[-1]
        return kernels.Source(
            x=launch.matrix(self.x, cols),
            bias=launch.columns(self.bias),
            residual=launch.matrix(self.residual, cols),
            total=launch.rows(total),
            dropout=dropout.params(launch, self.p, self.seed),
        )

    def formula(self) -> Tensor:
        x = self.x.to(working_dtype(self.residual.dtype))
        biased = x if self.bias is None else x + self.bias.to(x.dtype)
        return self.residual + dropout.formula(biased, self.p, self.seed)

    def save(self, ctx: Any, total: Tensor) -> None:
        ctx.options = (self.p, self.x.dtype)
        ctx.save_for_backward(self.bias, self.seed)

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        bias, seed = ctx.saved_tensors
        p, x_dtype = ctx.options
        dx_is_dtotal = passes_through(seed, x_dtype, dtotal.dtype)
        if dx_is_dtotal and bias is None:
            return dtotal, None, dtotal
        dx, dbias = dropout_add_backward(dtotal, bias, seed, p, x_dtype)
        return dtotal if dx_is_dtotal else dx, dbias, dtotal


def passes_through(seed: Tensor | None, x_dtype: torch.dtype, total_dtype: torch.dtype) -> bool:
    """Returns whether the gradient of x is that of the total itself, with no dropout or cast."""
    return seed is None and x_dtype == total_dtype


class DropoutAddBackward(NamedTuple):
    dtotal: Tensor
    bias: Tensor | None
    seed: Tensor | None
    p: float
    dx_dtype: torch.dtype

    @property
    def dx_is_dtotal(self) -> bool:
        """Whether dx equals dtotal, in which case it is not written and has no elements."""
        return passes_through(self.seed, self.dx_dtype, self.dtotal.dtype)

    def check(self) -> None:
        check_rows("dtotal", self.dtotal)
        check_like("bias", self.bias, self.dtotal.shape[-1:])
        check_dtype("dx_dtype", self.dx_dtype)
        dropout.check(self.p, self.seed)

    def outputs(self) -> tuple[Tensor, Tensor]:
        dx = self.dtotal.new_empty(
            0 if self.dx_is_dtotal else self.dtotal.shape, dtype=self.dx_dtype
        )
        return dx, gradient_for(self.bias, dx)

    def launch(self, launch: Launch, dx: Tensor, dbias: Tensor) -> None:
        dtotal, cols = self.dtotal, self.dtotal.shape[-1]
        parameters = parameter_dtype(dx.dtype, self.bias)
        sink = kernels.Sink(
            dtotal=launch.matrix(dtotal, cols),
            dresidual=NULL,
            dx=launch.rows(None if self.dx_is_dtotal else dx),
            dropout=dropout.params(launch, self.p, self.seed),
        )
        launch.run(
            kernels.BACKWARD,
            kernels.Choices(x=dx.dtype, parameters=parameters, total=dtotal.dtype),
            kernels.BackwardParams(sink),
            table="one_input_with_sums",
            rows=dtotal.numel() // cols,
            cols=cols,
            sums=[launch.total(dbias)],
        )

    def formula(self) -> tuple[Tensor | None, Tensor | None]:
        return self.gradients(self.dtotal.to(working_dtype(self.dtotal.dtype)))

    def gradients(self, dtotal: Tensor) -> tuple[Tensor | None, Tensor | None]:
        dx = dropout.formula(dtotal, self.p, self.seed)
        dbias = None if self.bias is None else dx.reshape(-1, dx.shape[-1]).sum(0)
        return None if self.dx_is_dtotal else dx, dbias


dropout_add_forward = define(DropoutAddForward)
dropout_add_backward = define(DropoutAddBackward)
