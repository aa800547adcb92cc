"""How each kernel lays threads over a row, as data. csrc/common/schedule.h is the C++ side.

A row takes the first schedule of its table that holds it. The tables are finite, so `build` can
cover them, and a changing sequence length compiles once for each entry at most.
"""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from megatron_kernels.backends.base import Target

_COLS_A_VECTOR = 8  # 16 bytes of a 16-bit type; fp32 rows take twice the vectors
_NVIDIA_REGISTERS = 65536  # on a multiprocessor
_REDUCTION_BYTES = 1024  # of shared memory, at most


class Schedule(NamedTuple):
    threads: int  # that share a row
    vectors: int  # for each of them
    registers: int = 0  # a thread's budget on NVIDIA, which sets the occupancy; 0 for no limit
    prefetch: bool = False  # load the next row before working on this one
    shared_sums: bool = False  # keep column sums in shared memory, as far as they fit
    tier: Literal["resident", "streamed", "tiled"] = "resident"

    def __str__(self) -> str:
        extras = ["prefetch"] * self.prefetch + ["shared"] * self.shared_sums
        extras += [f"r{self.registers}"] * bool(self.registers)
        return "-".join([f"{self.tier}{self.threads}x{self.vectors}", *extras])

    @property
    def cols(self) -> int:
        """That a group has in its registers at once."""
        return self.threads * self.vectors * _COLS_A_VECTOR

    def groups(self, target: Target) -> int:
        """Rows in a block. Narrow rows share one, since very small blocks limit occupancy."""
        return max(1, max(128, 4 * target.lanes) // self.threads)

    def instance(self, target: Target, width: int, ragged: bool, sums: int) -> str:
        """The C++ type, for vectors of `width` elements and a kernel with `sums` column sums."""
        vectors = self.vectors * _COLS_A_VECTOR // width
        block = self.threads * self.groups(target)
        min_blocks = _NVIDIA_REGISTERS // (block * self.registers) if self.registers else 1
        fitting = (target.shared_bytes - _REDUCTION_BYTES) // (block * width * 4)
        shared_sums = min(sums * vectors, fitting) if self.shared_sums else 0
        numbers = (self.threads, vectors, width, ragged, self.groups(target), max(min_blocks, 1))
        values = ", ".join(str(int(n)) for n in (*numbers, shared_sums, self.prefetch))
        return f"Schedule<{self.tier}, {values}>"


class Table(NamedTuple):
    aligned: Sequence[Schedule]
    ragged: Sequence[Schedule]  # for odd widths and misaligned tensors


def _resident(shapes: str, registers: int = 0, **options: bool) -> list[Schedule]:
    """From text such as "32x2 64x4", threads by vectors."""
    pairs = (shape.split("x") for shape in shapes.split())
    return [Schedule(int(t), int(v), registers, **options) for t, v in pairs]  # type: ignore[arg-type]


def _table(aligned: list[Schedule], ragged: list[Schedule], threads: int = 512) -> Table:
    """Rows too wide for registers are streamed."""
    general = Schedule(threads, 1, tier="streamed")
    return Table([*aligned, general], [*ragged, general])


def _always(*schedules: Schedule) -> Table:
    return Table(schedules, schedules)


# A ragged row may need one vector more than its width suggests. With three vectors a thread, the
# odd widths next to a power of two are well inside an entry.
_RAGGED = "16x3 64x3 128x3 256x3 512x3 768x3"

# The widths from 512 to 16384 follow the measurements in docs/performance.md.
_CAUSAL = "16x1 32x2 32x4 64x4 128x4 256x4 512x4 1024x4"
_NORM = "16x1 64x1 128x1 128x2 128x3 256x2 256x3 512x2 512x3 512x4 1024x4"
_NVIDIA = {
    "softmax": _table(_resident(_CAUSAL, 64), _resident(_RAGGED)),
    "masked_softmax": _table(
        _resident("16x1 32x2 64x2 128x2 256x2 512x2 1024x2 1024x4"), _resident(_RAGGED)
    ),
    "causal_softmax_backward": _table(_resident(_CAUSAL, 64), _resident(_RAGGED)),
    "softmax_backward": _table(
        _resident("16x1 32x2 128x1 256x1 512x1 512x2 1024x2 1024x4"), _resident(_RAGGED)
    ),
    "softmax_dropout_backward": _table(
        _resident("16x1 32x2 64x2 128x2 256x2 512x2 1024x2", 64), _resident(_RAGGED)
    ),
    "norm": _table(_resident(_NORM), _resident(_RAGGED)),
    "norm_backward": _table(
        _resident("16x1 64x1 64x2 128x2 128x3 128x4 256x3 256x4", prefetch=True)
        + _resident("384x4 512x4", shared_sums=True),
        _resident("16x3 64x3 128x3 256x3") + _resident("512x3 768x3", shared_sums=True),
    ),
    "add_norm": _table(_resident(_NORM), _resident(_RAGGED)),
    "add_norm_backward": _table(
        _resident("16x1 64x1 128x1 256x1 192x2 256x2", prefetch=True)
        + _resident("384x2 512x2 512x3 512x4", shared_sums=True),
        _resident("16x3 64x3 128x3 256x3") + _resident("512x3 768x3", shared_sums=True),
    ),
    "one_input": _always(Schedule(32, 4, tier="tiled")),
    "two_inputs": _always(Schedule(32, 2, tier="tiled")),
    "one_input_with_sums": _always(Schedule(32, 4, tier="tiled")),
    "inputs_with_sums": _always(Schedule(32, 2, prefetch=True, tier="tiled")),
    "cross_entropy": _always(Schedule(256, 4, tier="streamed")),
    "rotary": _always(Schedule(4, 1, tier="streamed")),
}

_AMD = {**_NVIDIA}

_INTEL = {**_NVIDIA}

TABLES = {"nvidia": _NVIDIA, "amd": _AMD, "intel": _INTEL}


def default_schedule(target: Target, table: str, span: int, ragged: bool) -> Schedule:
    """For rows that cover `span` columns of vectors."""
    schedules = TABLES[target.vendor][table][ragged]
    return next(s for s in schedules if s.tier != "resident" or span <= s.cols)


def widths(target: Target) -> list[int]:
    """Row widths that between them reach every entry of every table."""
    found = set()
    for table in TABLES[target.vendor].values():
        found |= {s.cols for s in table.aligned if s.tier == "resident"}
        found |= {s.cols - _COLS_A_VECTOR - 1 for s in table.ragged if s.tier == "resident"}
    return sorted({*found, 2 * max(found), 2 * max(found) + 1})


def alternatives(target: Target, default: Schedule, has_sums: bool) -> list[Schedule]:
    """The schedules that can stand in for `default`, which comes first."""
    threads = [2**n for n in range(2, 11)] + [192, 384, 768]
    threads = [t for t in threads if t <= target.max_threads]
    if default.tier == "resident":
        shapes = [(t, -(-default.cols // (t * _COLS_A_VECTOR))) for t in threads]
        shapes = [(t, v) for t, v in shapes if v <= 8 and t * v * _COLS_A_VECTOR == default.cols]
    else:
        near = [t for t in threads if t in (default.threads // 2, 2 * default.threads)]
        vectors = {1, 2, 4} if default.vectors > 1 else {1}
        shapes = list(itertools.product([default.threads, *near], sorted(vectors)))
    found = [default, *(Schedule(t, v, tier=default.tier) for t, v in shapes)]
    if has_sums:
        # Groups that share a block meet in shared memory, which must hold all their sums.
        found = [s for s in found if s == default or s.groups(target) == 1 or s.vectors <= 2]
    if has_sums and default.tier == "resident":
        options = [(True, False), (False, True), (True, True)]
        found += [s._replace(prefetch=p, shared_sums=m) for s in found for p, m in options]
    elif default.prefetch:
        found += [s._replace(prefetch=True) for s in found]
    return list(dict.fromkeys(found))
