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
    """Collects the arguments of one kernel launch, and runs it.

    The methods that take a tensor return the field that stands for it, which is null for None.
    """

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.launched: Launched | None = None
        self._backend = backend
        self._device = device
        self._width = 8  # elements in a vector
        self._ragged = False
        self._common_stride = 0  # divides every distance between rows
        self._tensors: list[Tensor] = []  # a copy must live until the kernel is in the stream

    def another(self) -> "Launch":
        """Returns a new Launch on this device, for an op of several, which is never replayed."""
        return Launch(self._backend, self._device)

    def rows(self, tensor: Tensor | None) -> Pointer:
        """Returns the address of a tensor accessed by rows, in a layout that the kernel knows."""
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
        """Returns a tensor's address and row stride.

        It is copied if its rows are not evenly spaced and contiguous.
        """
        if tensor is None:
            return Matrix(NULL, 0)
        if tensor.is_contiguous():
            return Matrix(self.rows(tensor), cols)
        tensor = with_contiguous_rows(tensor.reshape(-1, cols))
        self.note_stride(tensor.stride(0))
        return Matrix(self.rows(tensor), tensor.stride(0))

    def columns(self, tensor: Tensor | None) -> Pointer:
        """Returns the address of a tensor with a value for each column, such as a weight."""
        return NULL if tensor is None else self.side_rows(tensor.contiguous())

    def values(self, tensor: Tensor | None) -> Pointer:
        """Returns the address of a tensor that is accessed by element, such as a row statistic."""
        if tensor is None:
            return NULL
        tensor = tensor.contiguous()
        self._tensors.append(tensor)
        return Pointer(tensor.data_ptr())

    def total(self, tensor: Tensor) -> Pointer:
        """Returns the address for a column sum, or null for an empty tensor, which is unwanted."""
        return self.values(tensor) if tensor.numel() else NULL

    def note_stride(self, stride: int) -> None:
        """Notes a stride, in elements, that the kernel adds to an address. It may misalign rows."""
        self._common_stride = math.gcd(self._common_stride, stride)

    def require_ragged(self) -> None:
        """Forces the kernel for ragged rows, for a feature that only that kernel handles."""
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
        """Launches the kernel's instance for these arguments or, in a recording, only notes it.

        `table` names the kernel's schedules, and `sums` has a `total` for each column sum.
        """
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
