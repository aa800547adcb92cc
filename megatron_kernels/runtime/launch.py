"""Turns tensors into a kernel's arguments, noting whether vectors can be loaded whole."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kernels.backends import Backend
from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.kernel import (
    MAX_INDEX,
    Choice,
    Instance,
    Kernel,
    Problem,
    divisor,
    instances,
    too_many_rows,
)

_MAX_AXES = 5
_FP32 = torch.float32


def row_map_fields(operands: int) -> str:
    """Of a RowMap, in csrc/common/indexing.h."""
    return "i0q" + f"3I{operands}q" * _MAX_AXES


class Launched(NamedTuple):
    instance: Instance
    rows: int
    sums: Sequence[int]
    fields: Sequence[float]


class Launch:
    """One launch. Each method returns the fields that stand for a tensor; None is a null."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.launched: Launched | None = None
        self._backend = backend
        self._device = device
        self._width = 8
        self._addresses = self._strides = 0  # each or-ed together, for their alignment
        self._copies: list[Tensor] = []  # alive until the kernel is in the stream

    def rows(self, tensor: Tensor | None) -> int:
        """A tensor that is read or written row by row, and whose layout the kernel knows."""
        if tensor is None:
            return 0
        if tensor.dtype is _FP32:
            self._width = 4
        address = tensor.data_ptr()
        self._addresses |= address
        return address

    def matrix(self, tensor: Tensor | None, cols: int) -> tuple[int, int]:
        """Rows at any one distance from each other. Other layouts are copied."""
        if tensor is None:
            return 0, 0
        if tensor.is_contiguous():
            return self.rows(tensor), cols
        tensor = self.with_contiguous_rows(tensor.reshape(-1, cols))
        self._copies.append(tensor)
        self._strides |= tensor.stride(0)
        return self.rows(tensor), tensor.stride(0)

    def columns(self, tensor: Tensor | None) -> int:
        """A value for each column, such as a weight."""
        address = self.values(tensor)
        self._addresses |= address
        return address

    def values(self, tensor: Tensor | None) -> int:
        """A tensor that is accessed one element at a time, such as a statistic of each row."""
        if tensor is None:
            return 0
        if not tensor.is_contiguous():
            tensor = tensor.contiguous()
            self._copies.append(tensor)
        return tensor.data_ptr()

    def side_rows(self, tensor: Tensor | None) -> int:
        """Like `rows`, for a mask or table that is too small to decide the vector width."""
        address = 0 if tensor is None else tensor.data_ptr()
        self._addresses |= address
        return address

    def with_contiguous_rows(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    def note_strides(self, bits: int) -> None:
        """Distances, in elements and or-ed together, that the kernel adds to an address."""
        self._strides |= bits

    def note_irregular(self, irregular: bool) -> None:
        """Something else that only the kernels for ragged rows handle."""
        self._strides |= irregular

    def run(
        self,
        kernel: Kernel,
        table: str,
        choices: tuple[Choice, ...],
        rows: int,
        cols: int,
        *fields: float,
        sums: Sequence[int] = (),
    ) -> None:
        """`sums` has the address of each column total, or 0 for one that is not wanted."""
        backend, device, width = self._backend, self._device, self._width
        ragged = bool((cols | self._strides) % width or self._addresses % 16)
        key = (backend, device, kernel, table, choices, len(sums), cols, width, ragged)
        recording = prebuild.state.recording
        if recording is not None:
            target = recording.target or backend.target(device)
            recording.requests[Problem(*key[2:]).resolve(backend, target)[0]] = None
            return
        instance = instances.get(key)
        if instance is None:
            instance = instances[key] = Instance(backend, device, Problem(*key[2:]))
        instance.run(rows, sums, fields)
        self.launched = Launched(instance, rows, sums, fields)


Axis = tuple[int, tuple[int, ...]]  # a size, and each operand's stride along it


class RowMap(NamedTuple):
    fields: tuple[int, ...]
    stride_bits: int  # for `Launch.note_strides`


def row_map(axes: Sequence[Axis], tensors: int, counters: int = 0) -> RowMap | None:
    """Over `axes`, fastest first. None if too many remain once merged.

    The operands are tensors and then counters, such as a row's number, which need no alignment.
    """
    operands, stride_bits = tensors + counters, 0
    merged: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        stride_bits = functools.reduce(operator.or_, strides[:tensors], stride_bits)
        if merged and strides == tuple(merged[-1][0] * stride for stride in merged[-1][1]):
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, strides))
    if len(merged) > _MAX_AXES:
        return None
    fields, span, reached = [max(len(merged), 1)], 1, (0,) * operands
    for size, strides in merged:
        if span * size > MAX_INDEX:
            raise too_many_rows(math.prod(size for size, _ in merged))
        fields += (*divisor(span), *map(operator.sub, strides, reached))
        span, reached = span * size, tuple(size * stride for stride in strides)
    fields += [0] * (3 + operands) * (_MAX_AXES - len(merged))
    return RowMap(tuple(fields), stride_bits)
