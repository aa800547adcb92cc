"""A kernel template of csrc/common: which of its instances a call needs, and how to run that."""

import collections
import ctypes
import functools
import re
from array import array
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from megatron_kernels.backends import Backend, KernelSpec, Target, schedules, tuning
from megatron_kernels.backends.schedules import Schedule
from megatron_kernels.errors import LaunchError
from megatron_kernels.runtime import structs
from megatron_kernels.runtime.indexing import MAX_INDEX, Divisor, divisor, too_many_rows
from megatron_kernels.runtime.prebuild import Request
from megatron_kernels.runtime.structs import NULL, Pointer

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_WIDER_THAN_ANY_TABLE = 2**31

# By backend and kernel name. It shows that a kernel, and not the formula, did the work.
launch_counts: collections.Counter[tuple[str, str]] = collections.Counter()

Choices = TypeVar("Choices", bound=tuple[Any, ...])
Params = TypeVar("Params", bound=tuple[Any, ...])


@dataclass(frozen=True, eq=False)
class Kernel(Generic[Choices, Params]):
    name: str
    header: str
    template: str  # the C++ type, with {schedule} and the name of each choice in braces
    choices: type[Choices]  # a NamedTuple of its template arguments: dtypes, bools and C++ names
    params: type[Params]  # a NamedTuple of the members of its Params, after the grid and the sums

    def __post_init__(self) -> None:
        kernels[self.name] = self


kernels: dict[str, Kernel[Any, Any]] = {}


class Grid(NamedTuple):
    rows: int
    cols: int
    stripes: int
    tiles: Divisor


@functools.cache
def _arguments_struct(kernel: Kernel[Any, Any], sums: int) -> Any:
    """Returns the ctypes type of Arguments in csrc/common/entry.h, with `sums` column sums."""
    members = {"grid": structs.layout(Grid)}
    if sums:
        members["sums"] = structs.struct_of(partials=ctypes.c_void_p, totals=ctypes.c_void_p * sums)
    return structs.struct_of(
        stream=ctypes.c_void_p,
        max_grid_threads=ctypes.c_int64,
        params=structs.struct_of(**members, **structs.members(kernel.params)),
    )


def span(cols: int, width: int) -> int:
    """The columns that a row's vectors may cover: an odd row can start anywhere in one."""
    return cols + width - 1 if cols % width else cols


def default_schedule(
    target: Target, table: str, choices: tuple[Any, ...], ragged: bool, span: int
) -> Schedule:
    kind = "ragged" if ragged else "fp32" if torch.float32 in choices else "aligned"
    return schedules.default_schedule(target, table, kind, span)


def widest_span(schedule: Schedule) -> int:
    reach = schedule.reach
    return _WIDER_THAN_ANY_TABLE if reach == "any" else int(reach)


class Problem(NamedTuple):
    """The properties of a call that decide which instance of a kernel runs."""

    kernel: Kernel[Any, Any]
    table: str  # in backends/schedules/
    choices: Any
    sums: int
    span: int  # the widest that has the same entry in the table, so that problems are few
    width: int  # elements in a vector
    ragged: bool

    def __str__(self) -> str:
        """Returns the problem as one word, which is safe in a shell."""
        choices = ",".join(map(_in_cpp, self.choices))
        numbers = f"{self.sums}:{self.span}:{self.width}:{_in_cpp(self.ragged)}"
        return f"{self.kernel.name}:{self.table}:{choices}:{numbers}"

    @classmethod
    def parse(cls, word: str) -> "Problem":
        """Returns the problem that `str` wrote as this word, or raises ValueError."""
        pattern = r"(\w+):(\w+):([\w,]*):([0-3]):(\d{1,10}):([48]):(true|false)"
        match = re.fullmatch(pattern, word, re.ASCII)
        if not match or match[1] not in kernels:
            raise ValueError(f"{word!r} does not name a kernel of this version")
        name, table, choice_words, sums, span, width, ragged = match.groups()
        kernel = kernels[name]
        hints = kernel.choices.__annotations__.values()
        words = choice_words.split(",") if choice_words else []
        choices = [_from_cpp(*pair) for pair in zip(words, hints, strict=False)]
        known_table = all(table in tables for tables in schedules.TABLES.values())
        if not known_table or None in choices or len(words) != len(hints):
            raise ValueError(f"{word!r} does not name an instance of {name}")
        numbers = (int(sums), int(span), int(width))
        return cls(kernel, table, kernel.choices(*choices), *numbers, ragged == "true")

    @property
    def label(self) -> str:
        """The kernel's name and choices, as library labels and tuning files spell them."""
        words = [self.kernel.name]
        for name, choice in self.choices._asdict().items():
            if not isinstance(choice, bool):
                words.append(_in_cpp(choice))
            elif choice:
                words.append(name)
        if self.ragged:
            words.append("ragged")
        return "-".join(words)

    @property
    def arguments_struct(self) -> Any:
        return _arguments_struct(self.kernel, self.sums)

    def resolve(self, backend: Backend, target: Target) -> tuple[Request, Schedule]:
        default = default_schedule(target, self.table, self.choices, self.ragged, self.span)
        tuning_key = f"{self.label}/{self.table}/{default.reach}"
        valid = schedules.alternatives(target, default, self.sums)
        schedule = tuning.choose(backend, target, tuning_key, valid)
        label = f"{self.label}-{schedule}"
        warps = schedules.least_warps(target, label)
        instance = self.kernel.template.format(
            schedule=schedule.instance(target, self.width, self.ragged, self.sums, warps),
            **{name: _in_cpp(choice) for name, choice in self.choices._asdict().items()},
        )
        spec = KernelSpec(
            label,
            self.kernel.header,
            instance,
            assertions=structs.assertions(self.arguments_struct),
            problem=str(self),
        )
        return Request(backend, target, spec, tuning_key, tuple(valid)), schedule


def _in_cpp(choice: torch.dtype | bool | str) -> str:
    if isinstance(choice, torch.dtype):
        return DTYPE_NAMES[choice]
    return str(choice).lower() if isinstance(choice, bool) else choice


def _from_cpp(word: str, hint: type) -> torch.dtype | bool | str | None:
    if hint is str:
        return word if word.isidentifier() else None
    options: list[Any] = [True, False] if hint is bool else list(DTYPE_NAMES)
    return next((option for option in options if _in_cpp(option) == word), None)


class Instance:
    """A problem's library, loaded and ready on one device."""

    def __init__(self, backend: Backend, device: torch.device, problem: Problem) -> None:
        target = backend.target(device)
        request, schedule = problem.resolve(backend, target)
        library = backend.load(request.spec, target)
        library.mk_error_text.restype = ctypes.c_char_p

        self._backend, self._device, self._width = backend, device, problem.width
        self._label, self._library, self._launch = request.spec.label, library, library.mk_launch
        self._counted_as = (backend.name, problem.kernel.name)
        self._max_grid_threads = target.max_grid_threads
        self._groups = schedule.groups(target, problem.sums)
        self._tile_cols = schedule.cols if schedule.tier == "tiled" else None

        # Packed arguments are an array of 8-byte words, in which an address can be replaced.
        self._struct = problem.arguments_struct
        pointers = [f for f in structs.fields(self._struct) if f.scalar is ctypes.c_void_p]
        words = {pointer.path: pointer.offset // 8 for pointer in pointers}
        self._stream_word = words.pop("stream")
        self._partials_word = words.pop("params.sums.partials", 0)
        self.address_words = list(words.values())

        resident = ctypes.c_int64()
        with backend.device_guard(device) or nullcontext():
            stream = ctypes.c_void_p(backend.stream(device))
            if error := library.mk_prepare(stream, ctypes.byref(resident)):
                raise self._failure(error)
        self._resident_blocks = resident.value

    def resident_rows(self, cols: int) -> int:
        """The rows of this width that a kernel with sums takes in one trip; 0 for any other."""
        if not self._partials_word:
            return 0
        return self._resident_stripes(self._tiles(cols)) * self._groups

    def pack(
        self, rows: int, cols: int, sums: Sequence[Pointer], params: tuple[Any, ...]
    ) -> "tuple[array[int], int]":
        """Returns the arguments for `run`: the packed words, and the number of partial sums."""
        tiles = self._tiles(cols)
        stripes = -(-rows // self._groups)
        if sums:
            stripes = min(stripes, self._resident_stripes(tiles))
            if cols % self._width:  # all rows of a stripe must start alike in a vector
                stripes = min(rows, max(8, stripes - stripes % 8))
            params = ((NULL, tuple(sums)), *params)
        if stripes * tiles > MAX_INDEX:
            raise too_many_rows(rows)
        grid = (rows, cols, stripes, divisor(tiles))
        packed = self._struct(NULL, self._max_grid_threads, (grid, *params))
        return array("Q", bytes(packed)), len(sums) * stripes * cols

    def run(self, words: "array[int]", partial_sums: int) -> None:
        """Fills in the stream and the memory for partial sums, and launches."""
        backend, device = self._backend, self._device
        if partial_sums:
            partials = torch.empty(partial_sums, dtype=torch.float32, device=device)
            words[self._partials_word] = partials.data_ptr()
        words[self._stream_word] = backend.stream(device)
        guard = backend.device_guard(device)
        if guard is None:
            error = self._launch(words.tobytes())
        else:
            with guard:
                error = self._launch(words.tobytes())
        if error:
            raise self._failure(error)
        launch_counts[self._counted_as] += 1

    def _tiles(self, cols: int) -> int:
        return -(-span(cols, self._width) // self._tile_cols) if self._tile_cols else 1

    def _resident_stripes(self, tiles: int) -> int:
        return max(1, self._resident_blocks // tiles)

    def _failure(self, error: int) -> LaunchError:
        text = self._library.mk_error_text(error).decode(errors="replace")
        return LaunchError(
            f"cannot run {self._label} on {self._device}: "
            f"{self._backend.explain_launch_error(text)}"
        )


instances: dict[tuple[Backend, torch.device, Problem], Instance] = {}
recent: dict[Hashable, Instance] = {}  # the same, by a row's exact width; see launch.py
replays: dict[Hashable, Callable[[Any], Any]] = {}  # by signature; see replay.py


def forget_instances() -> None:
    """Drops every cached instance and replay, as is needed after a change of schedule or target."""
    instances.clear()
    recent.clear()
    replays.clear()
