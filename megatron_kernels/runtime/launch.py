"""Turns tensors into a kernel's arguments, noting whether vectors can be loaded whole."""

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kernels.backends import Backend
from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import (
    Choices,
    Instance,
    Kernel,
    Params,
    Problem,
    default_schedule,
    instances,
    recent,
    span,
    widest_span,
)
from megatron_kernels.runtime.structs import NULL, Pointer

VECTOR_BYTES = 16
_MAX_RECENT = 1024  # widths may change with every step


class Launched(NamedTuple):
    instance: Instance
    words: "array[int]"
    partial_sums: int


class Launch:
    """One launch. Each method returns the field that stands for a tensor; None is a null."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.launched: Launched | None = None
        self._backend = backend
        self._device = device
        self._width = 8  # elements in a vector
        self._ragged = False
        self._common_stride = 0  # divides every distance between rows
        self._tensors: list[Tensor] = []  # a copy must live until the kernel is in the stream

    def another(self) -> "Launch":
        """For an op of several launches, which is never replayed."""
        return Launch(self._backend, self._device)

    def rows(self, tensor: Tensor | None) -> Pointer:
        """A tensor that is read or written row by row, and whose layout the kernel knows."""
        if tensor is not None and tensor.dtype is torch.float32:
            self._width = 4
        return self.side_rows(tensor)

    def side_rows(self, tensor: Tensor | None) -> Pointer:
        """Like `rows`, for a mask or table that is too small to decide the vector width."""
        if tensor is None:
            return NULL
        self._tensors.append(tensor)
        address = tensor.data_ptr()
        if address % VECTOR_BYTES:
            self._ragged = True
        return Pointer(address)

    def matrix(self, tensor: Tensor | None, cols: int) -> Matrix:
        """Rows at any one distance from each other. Other layouts are copied."""
        if tensor is None:
            return Matrix(NULL, 0)
        if tensor.is_contiguous():
            return Matrix(self.rows(tensor), cols)
        tensor = with_contiguous_rows(tensor.reshape(-1, cols))
        self.note_stride(tensor.stride(0))
        return Matrix(self.rows(tensor), tensor.stride(0))

    def columns(self, tensor: Tensor | None) -> Pointer:
        """A value for each column, such as a weight."""
        return NULL if tensor is None else self.side_rows(tensor.contiguous())

    def values(self, tensor: Tensor | None) -> Pointer:
        """A tensor that is accessed one element at a time, such as a statistic of each row."""
        if tensor is None:
            return NULL
        tensor = tensor.contiguous()
        self._tensors.append(tensor)
        return Pointer(tensor.data_ptr())

    def total(self, tensor: Tensor) -> Pointer:
        """Where a column sum goes. One with no elements is not wanted."""
        return self.values(tensor) if tensor.numel() else NULL

    def note_stride(self, stride: int) -> None:
        """A distance, in elements, that the kernel adds to an address."""
        self._common_stride = math.gcd(self._common_stride, stride)

    def require_ragged(self) -> None:
        """For something else that only the kernels for ragged rows handle."""
        self._ragged = True

    def run(
        self,
        kernel: Kernel[Choices, Params],
        choices: Choices,
        params: Params,
        *,
        table: str,
        rows: int,
        cols: int,
        sums: Sequence[Pointer] = (),
    ) -> None:
        """`table` names the kernel's schedules, and `sums` has a `total` for each column sum."""
        backend, device, width = self._backend, self._device, self._width
        ragged = self._ragged or cols % width != 0 or self._common_stride % width != 0
        recording = prebuild.state.recording
        key = (backend, device, kernel, choices, table, len(sums), cols, width, ragged)
        instance = None if recording else recent.get(key)
        if instance is None:
            target = (recording and recording.target) or backend.target(device)
            reach = widest_span(default_schedule(target, table, choices, ragged, span(cols, width)))
            problem = Problem(kernel, table, choices, len(sums), reach, width, ragged)
            if recording is not None:
                request, _ = problem.resolve(backend, target)
                recording.requests[request] = None
                return
            if len(recent) >= _MAX_RECENT:
                recent.clear()
            instance = recent[key] = _instance(backend, device, problem)

        words, partial_sums = instance.pack(rows, cols, sums, params)
        instance.run(words, partial_sums)
        self.launched = Launched(instance, words, partial_sums)


def _instance(backend: Backend, device: torch.device, problem: Problem) -> Instance:
    key = (backend, device, problem)
    instance = instances.get(key)
    if instance is None:
        instance = instances[key] = Instance(backend, device, problem)
    return instance


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
