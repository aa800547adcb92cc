"""Bias, dropout and a residual connection. The kernels are in dropout_add.h."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.arguments import (
    address,
    check_dtype,
    check_like,
    check_range,
    check_rows,
    check_tensor,
    empty_like,
    gradient_for,
    parameter_dtype,
    working_dtype,
)
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


def bias_dropout_add(
    x: Tensor, bias: Tensor | None, residual: Tensor, p: float = 0.0, training: bool = True
) -> Tensor:
    """`residual + F.dropout(x + bias, p, training)`, in the wider dtype of x and the residual."""
    return dropout_add_forward(x, bias, *prepare(x, residual, p, training))


def prepare(
    x: Tensor, residual: Tensor, p: float, training: bool
) -> tuple[Tensor, float, Tensor | None]:
    """The residual in the dtype of the total, the rate that applies, and its seed."""
    check_tensor("x", x)
    check_tensor("residual", residual)
    check_range("p", p, 0, 1)
    if not isinstance(training, int):
        raise TypeError(f"training must be True or False, not {type(training).__name__}")
    if residual.dtype != x.dtype:
        check_dtype("x", x.dtype)
        check_dtype("residual", residual.dtype)
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    p = p if training else 0.0
    return residual, p, dropout.draw_seed("p", p, x.device)


SOURCE_FIELDS = f"Pq P Pq P {dropout.FIELDS}"
SINK_FIELDS = f"Pq P P {dropout.FIELDS}"
_FORWARD = Kernel(
    "dropout_add_forward",
    "common/dropout_add.h",
    "DropoutAddForward<{0}, {1}, {2}, {S}>",
    SOURCE_FIELDS,
)
_BACKWARD = Kernel(
    "dropout_add_backward",
    "common/dropout_add.h",
    "DropoutAddBackward<{0}, {1}, {2}, {S}>",
    SINK_FIELDS,
)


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
        choices = (x.dtype, parameter_dtype(x.dtype, self.bias), total.dtype)
        fields = self.source_fields(launch, total)
        launch.run(_FORWARD, "two_inputs", choices, total.numel() // cols, cols, *fields)

    def source_fields(self, launch: Launch, total: Tensor) -> tuple[float, ...]:
        cols = total.shape[-1]
        return (
            *launch.matrix(self.x, cols),
            launch.columns(self.bias),
            *launch.matrix(self.residual, cols),
            launch.rows(total),
            *dropout.fields(launch, self.p, self.seed),
        )

    def formula(self) -> Tensor:
        x = self.x.to(working_dtype(self.residual.dtype))
        biased = x if self.bias is None else x + self.bias.to(x.dtype)
        return self.residual + dropout.formula(biased, self.p, self.seed)

    def save(self, ctx: Any, total: Tensor) -> None:
        ctx.settings = (self.p, self.x.dtype)
        ctx.save_for_backward(self.bias, self.seed)

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        call = DropoutAddBackward(dtotal, *ctx.saved_tensors, *ctx.settings)
        if call.dx_is_dtotal and call.bias is None:
            return dtotal, None, dtotal
        dx, dbias = dropout_add_backward(*call)
        return dtotal if call.dx_is_dtotal else dx, dbias, dtotal


class DropoutAddBackward(NamedTuple):
    dtotal: Tensor
    bias: Tensor | None
    seed: Tensor | None
    p: float
    dx_dtype: torch.dtype

    @property
    def dx_is_dtotal(self) -> bool:
        """Then dx is not written, and has no elements."""
        return self.seed is None and self.dx_dtype == self.dtotal.dtype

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
        launch.run(
            _BACKWARD,
            "one_input_with_sums",
            (dx.dtype, parameter_dtype(dx.dtype, self.bias), dtotal.dtype),
            dtotal.numel() // cols,
            cols,
            *launch.matrix(dtotal, cols),
            0,
            launch.rows(None if self.dx_is_dtotal else dx),
            *dropout.fields(launch, self.p, self.seed),
            sums=(address(dbias),),
        )

    def formula(self) -> tuple[Tensor | None, Tensor | None]:
        return self.gradients(self.dtotal.to(working_dtype(self.dtotal.dtype)))

    def gradients(self, dtotal: Tensor) -> tuple[Tensor | None, Tensor | None]:
        dx = dropout.formula(dtotal, self.p, self.seed)
        dbias = None if self.bias is None else dx.reshape(-1, dx.shape[-1]).sum(0)
        return None if self.dx_is_dtotal else dx, dbias


dropout_add_forward = define(DropoutAddForward)
dropout_add_backward = define(DropoutAddBackward)
