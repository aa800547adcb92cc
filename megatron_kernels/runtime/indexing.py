"""How a kernel finds a row in a strided tensor: the structs of csrc/common/indexing.h."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_kernels.runtime.structs import Pointer, UInt32, layout, struct_of

MAX_INDEX = 2**32 - 1  # of a block, or of a row in a RowMap
_MAX_AXES = 5


class Matrix(NamedTuple):
    data: Pointer
    row_stride: int


class Divisor(NamedTuple):
    value: UInt32
    multiplier: UInt32
    shift: UInt32


@functools.lru_cache(maxsize=256)
def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, 2**32 * (2**shift - value) // value + 1, shift)


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor
    counters: tuple[int, ...] = ()  # the steps of numbers that go along, such as a row's own


class RowMap(NamedTuple):
    struct: ctypes.Structure
    common_stride: int  # divides every tensor's every stride


@functools.cache
def row_map_struct(operands: int) -> Any:
    """Returns the ctypes type of RowMap<operands>. The operands are the tensors, then counters."""
    axis = struct_of(span=layout(Divisor), jumps=ctypes.c_int64 * operands)
    return struct_of(rank=ctypes.c_int32, axes=axis * _MAX_AXES)


def row_map(axes: Sequence[Axis], operands: int) -> RowMap | None:
    """Returns the map over `axes`, given fastest first, or None if too many remain once merged."""
    axes = [axis for axis in axes if axis.size != 1]
    rows = math.prod(axis.size for axis in axes)
    if rows > MAX_INDEX:
        raise too_many_rows(rows)

    entries: list[tuple[Divisor, tuple[int, ...]]] = []
    span, reached = 1, (0,) * operands
    for size, strides, counters in axes:
        steps = strides + counters
        jumps = tuple(step - end for step, end in zip(steps, reached, strict=True))
        if any(jumps) or not entries:  # otherwise this axis only continues the one before
            entries.append((divisor(span), jumps))
        span, reached = span * size, tuple(size * step for step in steps)
    if len(entries) > _MAX_AXES:
        return None
    struct = row_map_struct(operands)(max(len(entries), 1), tuple(entries))
    return RowMap(struct, math.gcd(*(stride for axis in axes for stride in axis.strides)))


def too_many_rows(rows: int) -> ValueError:
    return ValueError(f"x has {rows} rows, which is more than one call can index; split it")
