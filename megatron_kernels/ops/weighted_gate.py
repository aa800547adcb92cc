"""The gated activations of an expert, whose rows are weighted by the router's probabilities."""

from typing import Any, NamedTuple

from torch import Tensor

from megatron_kernels.kernels import weighted_gate as kernels
from megatron_kernels.ops.activation import ActivationBackward, ActivationForward, as_gate
from megatron_kernels.runtime.arguments import (
    check_like,
    check_tensor,
    empty_like,
    in_working_dtype,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


def weighted_gated_activation(
    x: Tensor, probs: Tensor, *, activation: str = "silu", gate: str = "first"
) -> Tensor:
    """`gated_activation(x) * probs[..., None]`, rounded once. `probs` has a gradient too."""
    check_tensor("x", x)
    probs = in_working_dtype("probs", probs, x.dtype)
    return weighted_gate_forward(x, probs, *as_gate(activation, gate))


class WeightedGateForward(NamedTuple):
    x: Tensor
    probs: Tensor
    function: str  # its struct in activation.h
    swapped: bool  # the gate is the second half

    def unweighted(self) -> ActivationForward:
        return ActivationForward(self.x, None, self.function, self.swapped, gated=True)

    def check(self) -> None:
        self.unweighted().check()
        check_like("probs", self.probs, self.x.shape[:-1], working_dtype(self.x.dtype))

    def outputs(self) -> Tensor:
        return self.unweighted().outputs()

    def launch(self, launch: Launch, y: Tensor) -> None:
        params = kernels.ForwardParams(in_=self.input(launch), y=launch.rows(y))
        rows, cols = self.probs.numel(), y.shape[-1]
        launch.run(
            kernels.FORWARD, self.choices(), params, table="two_inputs", rows=rows, cols=cols
        )

    def choices(self) -> kernels.Choices:
        return kernels.Choices(self.function, self.x.dtype)

    def input(self, launch: Launch) -> kernels.Input:
        x, starts = launch.matrix(self.x, self.x.shape[-1]), self.unweighted().starts()
        return kernels.Input(x=x, probs=launch.values(self.probs), starts=starts)

    def formula(self) -> Tensor:
        return self.unweighted().formula() * self.probs[..., None]

    def save(self, ctx: Any, y: Tensor) -> None:
        ctx.options = (self.function, self.swapped)
        ctx.save_for_backward(self.x, self.probs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        return weighted_gate_backward(dy, *ctx.saved_tensors, *ctx.options)


class WeightedGateBackward(NamedTuple):
    dy: Tensor
    x: Tensor
    probs: Tensor
    function: str
    swapped: bool

    def forward(self) -> WeightedGateForward:
        return WeightedGateForward(self.x, self.probs, self.function, self.swapped)

    def check(self) -> None:
        self.forward().check()
        check_like("dy", self.dy, self.forward().unweighted().y_shape, self.x.dtype)

    def outputs(self) -> tuple[Tensor, Tensor]:
        return empty_like(self.x), empty_like(self.probs)

    def launch(self, launch: Launch, dx: Tensor, dprobs: Tensor) -> None:
        forward, rows, cols = self.forward(), dprobs.numel(), self.dy.shape[-1]
        params = kernels.BackwardParams(
            dy=launch.matrix(self.dy, cols),
            in_=forward.input(launch),
            dx=launch.rows(dx),
            dprobs=launch.values(dprobs),
        )
        table = "weighted_gate_backward"
        launch.run(kernels.BACKWARD, forward.choices(), params, table=table, rows=rows, cols=cols)

    def formula(self) -> tuple[Tensor, Tensor]:
        unweighted = self.forward().unweighted()
        dx, _ = ActivationBackward(self.dy * self.probs[..., None], *unweighted).formula()
        return dx, (self.dy * unweighted.formula()).sum(-1)


weighted_gate_forward = define(WeightedGateForward)
weighted_gate_backward = define(WeightedGateBackward)
