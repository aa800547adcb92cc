"""Rotary position embedding. Backward is the same op, transposed."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.kernels import rotary as kernels
from megatron_kernels.runtime.arguments import (
    check_broadcasts,
    check_constant,
    check_like,
    check_rows,
    check_tensor,
    empty_like,
    working_dtype,
)
from megatron_kernels.runtime.indexing import Axis, RowMap, row_map
from megatron_kernels.runtime.launch import Launch, with_contiguous_rows
from megatron_kernels.runtime.operator import define

Strides = tuple[int, ...]


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x * cos + rotate_half(x) * sin` on the first `cos.shape[-1]` features; the rest are kept.

    The other axes of `cos` and `sin` broadcast to those of `x`, which is read where it lies.
    """
    check_tensor("x", x)
    check_tables(cos, sin)
    return rotary(x, cos, sin, False)


def rotary_embedding_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`rotary_embedding` of `q` and of `k`, in one launch each way.

    They have the same dtype and features, and any other sizes to which the tables broadcast.
    """
    check_tensor("q", q)
    check_tensor("k", k)
    check_tables(cos, sin)
    return rotary_qk(q, k, cos, sin, False)


def check_tables(cos: Tensor, sin: Tensor) -> None:
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(name, table)
        check_constant(name, table)


class Rotary(NamedTuple):
    x: Tensor
    cos: Tensor
    sin: Tensor
    transposed: bool

    def check(self, name: str = "x") -> None:
        x, cos = self.x, self.cos
        check_rows(name, x)
        check_rows("cos", cos)
        check_like("sin", self.sin, cos.shape, cos.dtype)
        if cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= x.shape[-1]:
            raise ValueError(
                f"cos has shape {list(cos.shape)}, but its last size must be even, and from 2 to "
                f"the {x.shape[-1]} features of {name}"
            )
        check_broadcasts("cos", cos, (*x.shape[:-1], cos.shape[-1]))

    def outputs(self) -> Tensor:
        return empty_like(self.x)

    def launch(self, launch: Launch, y: Tensor) -> None:
        features = y.shape[-1]
        launch.run(
            kernels.ROTARY,
            self.choices(),
            kernels.Params(heads=self.heads(launch, y), head_cols=features),
            table="rotary",
            rows=y.numel() // features,
            cols=self.cos.shape[-1] // 2,
        )

    def choices(self) -> kernels.Choices:
        return kernels.Choices(x=self.x.dtype, tables=self.cos.dtype, transposed=self.transposed)

    def heads(self, launch: Launch, y: Tensor) -> kernels.Heads:
        leading = y.shape[:-1]
        x = with_contiguous_rows(self.x)
        cos = with_contiguous_rows(self.cos).expand(*leading, -1)
        sin = with_contiguous_rows(self.sin).expand(*leading, -1)
        layout = _layout(leading, x.stride(), cos.stride(), sin.stride())
        if layout is None:
            x, cos, sin = x.contiguous(), cos.contiguous(), sin.contiguous()
            layout = _layout(leading, x.stride(), cos.stride(), sin.stride())
        assert layout is not None
        launch.note_stride(layout.common_stride)
        launch.note_stride(y.shape[-1])
        return kernels.Heads(
            map=layout.struct,
            x=launch.rows(x),
            cos=launch.side_rows(cos),
            sin=launch.side_rows(sin),
            y=launch.rows(y),
        )

    def formula(self) -> Tensor:
        dtype = working_dtype(self.x.dtype)
        x, cos, sin = self.x.to(dtype), self.cos.to(dtype), self.sin.to(dtype)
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
        cos, sin = ctx.saved_tensors
        return (rotary(dy, cos, sin, not ctx.transposed),)


class RotaryQk(NamedTuple):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    transposed: bool

    def of(self, x: Tensor) -> Rotary:
        return Rotary(x, self.cos, self.sin, self.transposed)

    def is_empty(self) -> bool:
        return self.q.numel() == 0 and self.k.numel() == 0

    def check(self) -> None:
        self.of(self.q).check("q")
        self.of(self.k).check("k")
        check_like("k", self.k, (*self.k.shape[:-1], self.q.shape[-1]), self.q.dtype)

    def outputs(self) -> tuple[Tensor, Tensor]:
        return empty_like(self.q), empty_like(self.k)

    def launch(self, launch: Launch, new_q: Tensor, new_k: Tensor) -> None:
        q, k, features = self.of(self.q), self.of(self.k), new_q.shape[-1]
        if new_q.numel() == 0:
            return k.launch(launch.another(), new_k)
        if new_k.numel() == 0:
            return q.launch(launch.another(), new_q)
        params = kernels.QkParams(
            q=q.heads(launch, new_q),
            k=k.heads(launch, new_k),
            q_rows=new_q.numel() // features,
            head_cols=features,
        )
        rows, cols = (new_q.numel() + new_k.numel()) // features, self.cos.shape[-1] // 2
        launch.run(kernels.ROTARY_QK, q.choices(), params, table="rotary", rows=rows, cols=cols)

    def formula(self) -> tuple[Tensor, Tensor]:
        return self.of(self.q).formula(), self.of(self.k).formula()

    def save(self, ctx: Any, new_q: Tensor, new_k: Tensor) -> None:
        self.of(self.q).save(ctx, new_q)

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        transposed = not ctx.transposed
        if dq is not None and dk is not None:
            return rotary_qk(dq, dk, cos, sin, transposed)
        return tuple(None if dy is None else rotary(dy, cos, sin, transposed) for dy in (dq, dk))


@functools.lru_cache(maxsize=256)
def _layout(leading: tuple[int, ...], x: Strides, cos: Strides, sin: Strides) -> RowMap | None:
    axes = [Axis(size, (x[index], cos[index], sin[index])) for index, size in enumerate(leading)]
    return row_map(axes[::-1], kernels.OPERANDS)


rotary = define(Rotary)
rotary_qk = define(RotaryQk)
