"""Rotary position embedding. The kernel, in rotary.h, serves both directions."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.runtime.arguments import (
    check_broadcasts,
    check_constant,
    check_like,
    check_rows,
    check_tensor,
    empty_like,
    working_dtype,
)
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.launch import Launch, RowMap, row_map, row_map_fields
from megatron_kernels.runtime.operator import define


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + rotate_half(x) * sin` on the first `cos.shape[-1]` features; the rest are kept.

    The other axes of `cos` and `sin` broadcast to those of `x`, which is read where it lies.
    """
    check_tensor("x", x)
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(name, table)
        check_constant(name, table)
    return rotary(x, cos, sin, False)


_KERNEL = Kernel(
    "rotary",
    "common/rotary.h",
    "Rotary<{0}, {1}, {S}, {2}>",
    f"{row_map_fields(3)} PPPP q",
    "transposed",
)


class Rotary(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    transposed: bool

    def check(self) -> None:
        x, cos = self.x, self.cos
        check_rows("x", x)
        check_rows("cos", cos)
        check_like("sin", self.sin, cos.shape, cos.dtype)
        if cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= x.shape[-1]:
            raise ValueError(
                f"cos has shape {list(cos.shape)}, but its last size must be even, and from 2 to "
                f"the {x.shape[-1]} features of x"
            )
        check_broadcasts("cos", cos, (*x.shape[:-1], cos.shape[-1]))

    def outputs(self) -> Tensor:
        return empty_like(self.x)

    def launch(self, launch: Launch, y: Tensor) -> None:
        leading, features, rotated = y.shape[:-1], y.shape[-1], self.cos.shape[-1]
        x, cos, sin = map(launch.with_contiguous_rows, self[:3])
        inputs = [x, cos.expand(*leading, rotated), sin.expand(*leading, rotated)]
        layout = _layout(leading, *(t.stride() for t in inputs))
        if layout is None:
            inputs = [t.contiguous() for t in inputs]
            layout = _layout(leading, *(t.stride() for t in inputs))
        assert layout is not None
        axes, stride_bits = layout
        launch.note_strides(stride_bits | features)
        launch.run(
            _KERNEL,
            "rotary",
            (y.dtype, cos.dtype, self.transposed),
            y.numel() // features,
            rotated // 2,
            *axes,
            launch.rows(inputs[0]),
            launch.side_rows(inputs[1]),
            launch.side_rows(inputs[2]),
            launch.rows(y),
            features,
        )

    def formula(self) -> Tensor:
        x, cos, sin = (t.to(working_dtype(self.x.dtype)) for t in self[:3])
        rotated, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if self.transposed:
            a, b = (rotated * sin).chunk(2, -1)
            turned = torch.cat([b, -a], -1)
        else:
            a, b = rotated.chunk(2, -1)
            turned = torch.cat([-b, a], -1) * sin
        return torch.cat([rotated * cos + turned, rest], -1)

    def save(self, ctx: Any, y: Tensor) -> None:
        ctx.transposed = self.transposed
        ctx.save_for_backward(self.cos, self.sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor]:
        return (rotary(dy, *ctx.saved_tensors, not ctx.transposed),)


@functools.lru_cache(maxsize=256)
def _layout(leading: tuple[int, ...], *strides: tuple[int, ...]) -> RowMap | None:
    """For the strides of x, cos and sin."""
    axes = [(size, tuple(each[axis] for each in strides)) for axis, size in enumerate(leading)]
    return row_map(axes[::-1], tensors=3)


rotary = define(Rotary)
