"""A kernel template of csrc/common: which of its instances a call needs, and how to run that."""

import collections
import ctypes
import re
import struct
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megatron_kernels.backends import Backend, KernelSpec, Target, schedules, tuning
from megatron_kernels.backends.schedules import Schedule
from megatron_kernels.errors import BuildError, LaunchError
from megatron_kernels.runtime.prebuild import Request

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}

MAX_INDEX = 2**32 - 1  # of a block, or of a row in a RowMap

# By backend and kernel name. It shows that a kernel, and not the formula, did the work.
launch_counts: collections.Counter[tuple[str, str]] = collections.Counter()

Choice = torch.dtype | bool | str  # a template argument


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    header: str
    template: str  # the C++ type, with {0}, {1}… for the choices and {S} for the schedule
    fields: str  # of its Params after the grid and the sums, in the notation of `struct`
    flags: str = ""  # a word for each choice that is True or False, for the library's label

    def label(self, choices: Sequence[Choice]) -> str:
        flags = iter(self.flags.split())
        words = [next(flags) * c if isinstance(c, bool) else _word(c) for c in choices]
        return "-".join(filter(None, [self.name, *words]))


class Problem(NamedTuple):
    """All that decides which instance runs."""

    kernel: Kernel
    table: str  # in backends/schedules.py
    choices: tuple[Choice, ...]
    sums: int
    cols: int
    width: int  # elements in a vector
    ragged: bool

    @property
    def span(self) -> int:
        """Columns that a row's vectors may cover: an odd row can start anywhere in one."""
        return self.cols + (self.width - 1 if self.cols % self.width else 0)

    def resolve(self, backend: Backend, target: Target) -> tuple[Request, Schedule]:
        name = self.kernel.label(self.choices) + "-ragged" * self.ragged
        kind = "ragged" if self.ragged else "fp32" if torch.float32 in self.choices else "aligned"
        default = schedules.default_schedule(target, self.table, kind, self.span)
        reach = default.cols if default.tier == "resident" else "any"
        problem = f"{name}/{self.table}/{reach}"
        valid = schedules.alternatives(target, default, self.sums)
        schedule = tuning.choose(backend, target, problem, valid)
        instance = self.kernel.template.format(
            *map(_word, self.choices),
            S=schedule.instance(target, self.width, self.ragged, self.sums),
        )
        spec = KernelSpec(f"{name}-{schedule}", self.kernel.header, instance)
        return Request(backend, target, spec, problem, tuple(valid)), schedule


def _word(choice: Choice) -> str:
    if isinstance(choice, torch.dtype):
        return DTYPE_NAMES[choice]
    return str(choice).lower() if isinstance(choice, bool) else choice


class Instance:
    """A problem's library, loaded and ready on one device."""

    def __init__(self, backend: Backend, device: torch.device, problem: Problem) -> None:
        target = backend.target(device)
        request, schedule = problem.resolve(backend, target)
        library = backend.load(request.spec, target)
        library.mk_arguments_size.restype = ctypes.c_int64
        library.mk_error_text.restype = ctypes.c_char_p

        sums = "P" * (1 + problem.sums) if problem.sums else ""
        layout = struct.Struct(f"Pq qqq3I0q {sums} {problem.kernel.fields} 0q")
        if layout.size != library.mk_arguments_size():
            raise BuildError(
                f"the Python and C++ arguments of {request.spec.label} differ in size. "
                "Reinstall megatron-kernels, or if you changed one, change the other"
            )

        repeats = re.findall(r"(\d*)([a-zA-Z])", "P" * problem.sums + problem.kernel.fields)
        codes = "".join(code * int(count or 1) for count, code in repeats)
        self.address_fields = [i for i, code in enumerate(codes) if code == "P"]  # sums come first

        self._backend, self._device, self._problem = backend, device, problem
        self._label, self._library = request.spec.label, library
        self._pack, self._launch = layout.pack, library.mk_launch
        self._counted_as = (backend.name, problem.kernel.name)
        self._max_grid_threads = target.max_grid_threads
        self._groups = schedule.groups(target, problem.sums)
        tiles = -(-problem.span // schedule.cols) if schedule.tier == "tiled" else 1
        self._tiles = divisor(tiles)

        resident = ctypes.c_int64()
        with backend.device_guard(device) or nullcontext():
            stream = ctypes.c_void_p(backend.stream(device))
            self._check(library.mk_prepare(stream, ctypes.byref(resident)))
        self._persistent_stripes = max(1, resident.value // tiles)

    def run(self, rows: int, sums: Sequence[int], fields: Sequence[float]) -> None:
        backend, device, cols = self._backend, self._device, self._problem.cols
        stripes = -(-rows // self._groups)
        if sums:
            stripes = min(stripes, self._persistent_stripes)
            if cols % self._problem.width:  # all rows of a stripe must start alike in a vector
                stripes = min(rows, max(8, stripes - stripes % 8))
            partials = torch.empty(len(sums) * stripes * cols, dtype=torch.float32, device=device)
            sums = (partials.data_ptr(), *sums)
        if stripes * self._tiles[0] > MAX_INDEX:
            raise too_many_rows(rows)
        stream, limit = backend.stream(device), self._max_grid_threads
        arguments = self._pack(stream, limit, rows, cols, stripes, *self._tiles, *sums, *fields)
        guard = backend.device_guard(device)
        if guard is None:
            self._check(self._launch(arguments))
        else:
            with guard:
                self._check(self._launch(arguments))
        launch_counts[self._counted_as] += 1

    def _check(self, error: int) -> None:
        if error:
            text = self._library.mk_error_text(error).decode(errors="replace")
            raise LaunchError(
                f"cannot run {self._label} on {self._device}: "
                f"{self._backend.explain_launch_error(text)}"
            )


def too_many_rows(rows: int) -> ValueError:
    return ValueError(f"x has {rows} rows, which is more than one call can index; split it")


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of a Divisor, in csrc/common/indexing.h."""
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift


instances: dict[Hashable, Instance] = {}  # by backend, device and the fields of a Problem
replays: dict[Hashable, Callable[[Any], Any]] = {}  # by signature; see replay.py


def forget_instances() -> None:
    """For after a change of schedule or target."""
    instances.clear()
    replays.clear()
