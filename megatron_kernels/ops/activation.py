"""Bias-GELU and the gated activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.kernels import activation as kernels
from megatron_kernels.runtime.arguments import (
    check_like,
    check_rows,
    check_tensor,
    empty_like,
    gradient_for,
    parameter_dtype,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


class Activation(NamedTuple):
    function: str  # its struct in activation.h
    value: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]  # takes dy and x


_aten = torch.ops.aten
ACTIVATIONS = {
    "silu": Activation("Silu", F.silu, _aten.silu_backward),
    "gelu": Activation("GeluErf", F.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(
        "GeluTanh",
        partial(F.gelu, approximate="tanh"),
        partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "relu": Activation("Relu", F.relu, partial(_aten.threshold_backward, threshold=0)),
    "identity": Activation("Identity", lambda x: x, lambda dy, x: dy),
}
_BY_FUNCTION = {activation.function: activation for activation in ACTIVATIONS.values()}


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`F.gelu(x + bias)`, by default in the tanh form that Megatron fuses; "none" uses erf."""
    check_tensor("x", x)
    if approximate not in ("tanh", "none"):
        raise ValueError(f'approximate is {approximate!r}, but must be "tanh" or "none"')
    return activation_forward(x, bias, "GeluTanh" if approximate == "tanh" else "GeluErf")


def gated_activation(
    x: Tensor, bias: Tensor | None = None, *, activation: str = "silu", gate: str = "first"
) -> Tensor:
    """`activation(a) * b`, for the halves of the last axis of `x + bias`. `gate` says which is a.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "identity".
    """
    check_tensor("x", x)
    function, swapped = as_gate(activation, gate)
    return activation_forward(x, bias, function, swapped, True)


def as_gate(activation: str, gate: str) -> tuple[str, bool]:
    """Returns the activation's struct in activation.h, and whether the second half is the gate."""
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {list(ACTIVATIONS)}")
    if gate not in ("first", "second"):
        raise ValueError(f'gate is {gate!r}, but must be "first" or "second"')
    return ACTIVATIONS[activation].function, gate == "second"


def swiglu(x: Tensor, bias: Tensor | None = None, *, gate: str = "first") -> Tensor:
    """`gated_activation` with SiLU."""
    return gated_activation(x, bias, gate=gate)


class ActivationForward(NamedTuple):
    x: Tensor
    bias: Tensor | None
    function: str  # its struct in activation.h
    swapped: bool = False  # the gate is the second half
    gated: bool = False  # "Silu" is gated even if this is False

    @property
    def has_gate(self) -> bool:
        return self.gated or self.function == "Silu"

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.x.shape[-1] // (2 if self.has_gate else 1))

    def check(self) -> None:
        check_rows("x", self.x)
        check_like("bias", self.bias, self.x.shape[-1:])
        if self.function not in _BY_FUNCTION:
            raise ValueError(f"function is {self.function!r}, not one of {list(_BY_FUNCTION)}")
        if self.has_gate and self.x.shape[-1] % 2:
            raise ValueError(f"x has shape {list(self.x.shape)}, but its last size must be even")

    def outputs(self) -> Tensor:
        return self.x.new_empty(self.y_shape)

    def launch(self, launch: Launch, y: Tensor) -> None:
        cols = y.shape[-1]
        launch.run(
            kernels.FORWARD,
            self.choices(),
            kernels.ForwardParams(in_=self.input(launch), y=launch.rows(y)),
            table="two_inputs" if self.has_gate else "one_input",
            rows=y.numel() // cols,
            cols=cols,
        )

    def choices(self) -> kernels.Choices:
        parameters = parameter_dtype(self.x.dtype, self.bias)
        return kernels.Choices(self.function, self.has_gate, self.x.dtype, parameters)

    def input(self, launch: Launch) -> kernels.Input:
        x = launch.matrix(self.x, self.x.shape[-1])
        return kernels.Input(x=x, bias=launch.columns(self.bias), starts=self.starts())

    def starts(self) -> tuple[int, int]:
        """Returns the first columns of the half that is activated, and of the other half."""
        half = self.x.shape[-1] // 2
        return (half, 0) if self.has_gate and self.swapped else (0, half)

    def formula(self) -> Tensor:
        value = _BY_FUNCTION[self.function].value
        if not self.has_gate:
            return value(self.biased())
        a, b = self.halves()
        return value(a) * b

    def biased(self) -> Tensor:
        x = self.x.to(working_dtype(self.x.dtype))
        return x if self.bias is None else x + self.bias.to(x.dtype)

    def halves(self) -> tuple[Tensor, Tensor]:
        first, second = self.biased().chunk(2, -1)
        return (second, first) if self.swapped else (first, second)

    def save(self, ctx: Any, y: Tensor) -> None:
        ctx.options = (self.function, self.swapped, self.gated)
        ctx.save_for_backward(self.x, self.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        function, swapped, gated = ctx.options
        return activation_backward(dy, x, bias, function, swapped, gated)


class ActivationBackward(NamedTuple):
    dy: Tensor
    x: Tensor
    bias: Tensor | None
    function: str
    swapped: bool = False
    gated: bool = False

    def forward(self) -> ActivationForward:
        return ActivationForward(self.x, self.bias, self.function, self.swapped, self.gated)

    def check(self) -> None:
        forward = self.forward()
        forward.check()
        check_like("dy", self.dy, forward.y_shape, self.x.dtype)

    def outputs(self) -> tuple[Tensor, Tensor]:
        return empty_like(self.x), gradient_for(self.bias, self.x)

    def launch(self, launch: Launch, dx: Tensor, dbias: Tensor) -> None:
        forward, cols = self.forward(), self.dy.shape[-1]
        params = kernels.BackwardParams(
            dy=launch.matrix(self.dy, cols), in_=forward.input(launch), dx=launch.rows(dx)
        )
        starts = forward.starts() if forward.has_gate else (0,)
        launch.run(
            kernels.BACKWARD,
            forward.choices(),
            params,
            table="inputs_with_sums",
            rows=self.dy.numel() // cols,
            cols=cols,
            sums=[launch.total(dbias[start:]) for start in starts],
        )

    def formula(self) -> tuple[Tensor, Tensor | None]:
        forward, activation = self.forward(), _BY_FUNCTION[self.function]
        dy = self.dy.to(working_dtype(self.x.dtype))
        if forward.has_gate:
            a, b = forward.halves()
            da, db = activation.gradient(dy * b, a), dy * activation.value(a)
            dx = torch.cat([db, da] if self.swapped else [da, db], -1)
        else:
            dx = activation.gradient(dy, forward.biased())
        return dx, None if self.bias is None else dx.reshape(-1, dx.shape[-1]).sum(0)


activation_forward = define(ActivationForward)
activation_backward = define(ActivationBackward)
