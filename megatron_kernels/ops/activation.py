"""Bias-GELU and SwiGLU. The kernels are in activation.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.runtime.arguments import (
    address,
    check_like,
    check_rows,
    check_tensor,
    empty_like,
    gradient_for,
    parameter_dtype,
    working_dtype,
)
from megatron_kernels.runtime.kernel import Choice, Kernel
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`F.gelu(x + bias)`, by default in the tanh form that Megatron fuses; "none" uses erf."""
    check_tensor("x", x)
    if approximate not in ("tanh", "none"):
        raise ValueError(f'approximate is {approximate!r}, but must be "tanh" or "none"')
    return activation_forward(x, bias, "GeluTanh" if approximate == "tanh" else "GeluErf")


def swiglu(x: Tensor, bias: Tensor | None = None, *, gate: str = "first") -> Tensor:
    """`F.silu(a) * b`, for the halves of the last axis of `x + bias`. `gate` says which is a."""
    check_tensor("x", x)
    if gate not in ("first", "second"):
        raise ValueError(f'gate is {gate!r}, but must be "first" or "second"')
    return activation_forward(x, bias, "Silu", gate == "second")


_FORWARD = Kernel(
    "activation_forward",
    "common/activation.h",
    "ActivationForward<{0}, {1}, {2}, {3}, {S}>",
    "Pq P qq P",
    "gated",
)
_BACKWARD = Kernel(
    "activation_backward",
    "common/activation.h",
    "ActivationBackward<{0}, {1}, {2}, {3}, {S}>",
    "Pq Pq P qq P",
    "gated",
)
_GELU_FORMS = {"GeluTanh": "tanh", "GeluErf": "none"}


class ActivationForward(NamedTuple):
    x: Tensor
    bias: Tensor | None
    function: str  # its name in activation.h
    swapped: bool = False  # the gate is the second half

    @property
    def gated(self) -> bool:
        return self.function == "Silu"

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.x.shape[-1] // (2 if self.gated else 1))

    def check(self) -> None:
        check_rows("x", self.x)
        check_like("bias", self.bias, self.x.shape[-1:])
        if not self.gated and self.function not in _GELU_FORMS:
            raise ValueError(f"function is {self.function!r}, not GeluTanh, GeluErf or Silu")
        if self.gated and self.x.shape[-1] % 2:
            raise ValueError(f"x has shape {list(self.x.shape)}, but its last size must be even")

    def outputs(self) -> Tensor:
        return self.x.new_empty(self.y_shape)

    def launch(self, launch: Launch, y: Tensor) -> None:
        cols = y.shape[-1]
        launch.run(
            _FORWARD,
            "two_inputs" if self.gated else "one_input",
            self.choices(),
            y.numel() // cols,
            cols,
            *self.input_fields(launch),
            launch.rows(y),
        )

    def input_fields(self, launch: Launch) -> tuple[int, ...]:
        return *launch.matrix(self.x, self.x.shape[-1]), launch.columns(self.bias), *self.starts()

    def starts(self) -> tuple[int, int]:
        """The first columns of a and b."""
        half = self.x.shape[-1] // 2
        return (half, 0) if self.gated and self.swapped else (0, half)

    def in_order(self, halves: Sequence[Tensor]) -> Sequence[Tensor]:
        return halves[::-1] if self.swapped else halves

    def choices(self) -> tuple[Choice, ...]:
        return self.function, self.gated, self.x.dtype, parameter_dtype(self.x.dtype, self.bias)

    def formula(self) -> Tensor:
        if self.gated:
            a, b = self.in_order(self.biased().chunk(2, -1))
            return F.silu(a) * b
        return F.gelu(self.biased(), approximate=_GELU_FORMS[self.function])

    def biased(self) -> Tensor:
        x = self.x.to(working_dtype(self.x.dtype))
        return x if self.bias is None else x + self.bias.to(x.dtype)

    def save(self, ctx: Any, y: Tensor) -> None:
        ctx.settings = self[2:]
        ctx.save_for_backward(self.x, self.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return activation_backward(dy, *ctx.saved_tensors, *ctx.settings)


class ActivationBackward(NamedTuple):
    dy: Tensor
    x: Tensor
    bias: Tensor | None
    function: str
    swapped: bool = False

    def forward(self) -> ActivationForward:
        return ActivationForward(*self[1:])

    def check(self) -> None:
        forward = self.forward()
        forward.check()
        check_like("dy", self.dy, forward.y_shape, self.x.dtype)

    def outputs(self) -> tuple[Tensor, Tensor]:
        return empty_like(self.x), gradient_for(self.bias, self.x)

    def launch(self, launch: Launch, dx: Tensor, dbias: Tensor) -> None:
        forward, cols = self.forward(), self.dy.shape[-1]
        launch.run(
            _BACKWARD,
            "inputs_with_sums",
            forward.choices(),
            self.dy.numel() // cols,
            cols,
            *launch.matrix(self.dy, cols),
            *forward.input_fields(launch),
            launch.rows(dx),
            sums=[address(dbias[start:]) for start in forward.starts()[: 1 + forward.gated]],
        )

    def formula(self) -> tuple[Tensor, Tensor | None]:
        forward = self.forward()
        x = forward.biased()
        dy = self.dy.to(x.dtype)
        if forward.gated:
            a, b = forward.in_order(x.chunk(2, -1))
            dx = torch.cat(
                [*forward.in_order([torch.ops.aten.silu_backward(dy * b, a), dy * F.silu(a)])], -1
            )
        else:
            dx = torch.ops.aten.gelu_backward(dy, x, approximate=_GELU_FORMS[self.function])
        return dx, None if self.bias is None else dx.reshape(-1, x.shape[-1]).sum(0)


activation_forward = define(ActivationForward)
activation_backward = define(ActivationBackward)
