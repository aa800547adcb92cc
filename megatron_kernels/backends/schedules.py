"""How each kernel lays threads over a row, as data. csrc/common/schedule.h is the C++ side.

A row takes the first schedule of its table that holds it. The tables are finite, so `build` can
cover them, and a changing sequence length compiles once for each entry at most.
"""

import itertools
import re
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

    def groups(self, target: Target, sums: int) -> int:
        """Rows in a block. Narrow rows share one, since very small blocks limit occupancy."""
        groups = max(1, max(128, 4 * target.lanes) // self.threads)
        # Groups add up their column sums in shared memory, which must hold them all.
        while groups > 1 and groups * sums * self.cols * 4 > target.shared_bytes - _REDUCTION_BYTES:
            groups //= 2
        return groups

    def instance(self, target: Target, width: int, ragged: bool, sums: int) -> str:
        """The C++ type, for vectors of `width` elements and a kernel with `sums` column sums."""
        vectors = self.vectors * _COLS_A_VECTOR // width
        groups = self.groups(target, sums)
        block = self.threads * groups
        min_blocks = _NVIDIA_REGISTERS // (block * self.registers) if self.registers else 1
        fitting = (target.shared_bytes - _REDUCTION_BYTES) // (block * width * 4)
        shared_sums = min(sums * vectors, fitting) if self.shared_sums else 0
        numbers = (self.threads, vectors, width, ragged, groups, max(min_blocks, 1))
        values = ", ".join(str(int(n)) for n in (*numbers, shared_sums, self.prefetch))
        return f"Schedule<{self.tier}, {values}>"


# A table has a list for each kind of row: "aligned" 16-bit rows, aligned rows of a call with an
# "fp32" tensor, and "ragged" rows, which have an odd width or a misaligned tensor.
Table = dict[str, list[Schedule]]


def _table(aligned: str, fp32: str, ragged: str) -> Table:
    """From entries such as 256x2:128ps: threads by vectors, registers, prefetch, shared sums.

    Rows that are wider than the last entry are streamed.
    """

    def parse(entry: str) -> Schedule:
        match = re.fullmatch(r"(\d+)x(\d+)(?::(\d+))?(p?)(s?)", entry)
        assert match, entry
        threads, vectors, registers, prefetch, shared = match.groups("0")
        return Schedule(int(threads), int(vectors), int(registers), bool(prefetch), bool(shared))

    texts = {"aligned": aligned, "fp32": fp32, "ragged": ragged}
    general = Schedule(512, 1, tier="streamed")
    return {kind: [*map(parse, text.split()), general] for kind, text in texts.items()}


def _always(schedule: Schedule) -> Table:
    unlimited = schedule._replace(registers=0)
    return {"aligned": [schedule], "fp32": [unlimited], "ragged": [unlimited]}


def _elementwise(threads: int) -> dict[str, Table]:
    """Each thread has 64 bytes or more in flight."""
    return {
        "one_input": _always(Schedule(threads, 4, tier="tiled")),
        "two_inputs": _always(Schedule(threads, 2, tier="tiled")),
        "one_input_with_sums": _always(Schedule(threads, 4, tier="tiled")),
        "inputs_with_sums": _always(Schedule(threads, 2, 168, prefetch=True, tier="tiled")),
        "cross_entropy": _always(Schedule(256, 4, tier="streamed")),
        "rotary": _always(Schedule(4, 1, tier="streamed")),
    }


# A ragged row may need one vector more than its width suggests. With three vectors a thread, the
# odd widths next to a power of two are well inside an entry.
_RAGGED = "16x3 64x3 128x3 256x3 512x3 768x3"
_RAGGED_SUMS = "16x3 64x3 128x3 256x3 512x3s 768x3s"
_TWO_EACH = "16x1 32x2 64x2 128x2 256x2 512x2 1024x2"

# docs/performance.md says where these come from. A register budget keeps enough blocks on a
# multiprocessor; tools/kernel_resources.py checks that the compiler meets it without a spill.
_CAUSAL = _table("16x1 32x2 32x4:64 64x4:64 128x4:64 256x4:64 512x4:64 1024x4", _TWO_EACH, _RAGGED)
_NVIDIA = {
    "softmax": _CAUSAL,
    "causal_softmax_backward": _CAUSAL,
    "masked_softmax": _table(
        "16x1 32x2 64x2 128x2:48 256x2:48 512x2:64 512x4:64 1024x4", _TWO_EACH, _RAGGED
    ),
    "softmax_backward": _table(
        "16x1 32x2 128x1 256x1 512x1 512x2:40 512x4:64 1024x4", _TWO_EACH, _RAGGED
    ),
    "softmax_dropout": _table(
        "16x1 32x2 32x4:80 64x4:80 128x4:80 256x4:64 512x4:64 1024x4", _TWO_EACH, _RAGGED
    ),
    "softmax_dropout_backward": _table(
        "16x1 32x2:64 32x4:102 64x4:102 128x4:102 256x4:128 512x4", _TWO_EACH, _RAGGED
    ),
    "norm": _table(
        "16x1 64x1 128x1:32 128x2:40 128x3:40 256x2:40 256x3:40 512x2:40 512x3:40 512x4:64 1024x4",
        _TWO_EACH,
        _RAGGED,
    ),
    "add_norm": _table(
        "16x1 64x1 128x1 128x2:48 128x3:64 256x2:48 256x3:64 512x2:64 512x3:64 512x4:64 1024x4",
        _TWO_EACH,
        _RAGGED,
    ),
    "norm_backward": _table(
        "16x1p 64x1p 64x2:128p 128x2:128p 128x3:168p 128x4p 256x3:128p 256x4p 384x4ps 512x4ps",
        "16x1p 64x1p 128x1p 128x2p 256x2p 512x2s 512x3s 512x4s",
        _RAGGED_SUMS,
    ),
    "norm_backward_from_output": _table(
        "16x1p 64x1p 64x2:128p 128x2:128p 128x3:168p 256x2:128p 384x2p 512x2p 384x4ps 512x4s",
        "16x1p 64x1p 128x1p 128x2p 256x2p 512x2s 512x3s 512x4s",
        _RAGGED_SUMS,
    ),
    "add_norm_backward": _table(
        "16x1p 64x1p 128x1:96p 128x2:128p 192x2p 256x2:128ps 384x2ps 512x2ps 512x3ps 512x4s",
        "16x1p 64x1p 128x1p 128x2p 256x2p 512x2s 512x3s 512x4s",
        _RAGGED_SUMS,
    ),
    **_elementwise(32),
}

# A row has a whole wave of 64 from 512 columns on. With 64 KiB of LDS, the column sums of the
# widest rows stay partly in registers, of which 512 threads may have 256 each.
_AMD_ROWS = _table("16x1 64x1 64x2 64x4 128x4 256x4 512x4 1024x4", _TWO_EACH, _RAGGED)
_AMD_SUMS = _table(
    "16x1p 64x1p 128x1p 256x1p 256x2p 256x3p 512x2p 512x3ps 512x4s",
    "16x1p 64x1p 128x1p 256x1p 256x2p 512x2p 512x3s 512x4s",
    _RAGGED_SUMS,
)

# A work-item has 128 registers in a sub-group of 16, whatever the size of its work-group.
_INTEL_ROWS = _table("16x1 32x2 32x4 64x4 128x4 256x4 512x4 1024x4", _TWO_EACH, _RAGGED)
_INTEL_SUMS = _table(
    "16x1p 64x1p 128x1p 256x1p 512x1p 1024x1p 768x2s 1024x2s",
    "16x1 64x1 128x1 256x1 512x1 1024x1 768x2s 1024x2s",
    "16x2 128x2 192x2 384x2 768x2s 768x3s",
)


def _vendor(rows: Table, sums: Table, threads: int) -> dict[str, Table]:
    tables = {name: sums if "norm_backward" in name else rows for name in _NVIDIA}
    heaviest = {"softmax_dropout_backward": _table(_TWO_EACH, _TWO_EACH, _RAGGED)}
    return tables | heaviest | _elementwise(threads)


TABLES = {
    "nvidia": _NVIDIA,
    "amd": _vendor(_AMD_ROWS, _AMD_SUMS, threads=64),
    "intel": _vendor(_INTEL_ROWS, _INTEL_SUMS, threads=32),
}


def default_schedule(target: Target, table: str, kind: str, span: int) -> Schedule:
    """For rows whose vectors cover `span` columns."""
    schedules = TABLES[target.vendor][table][kind]
    return next(s for s in schedules if s.tier != "resident" or span <= s.cols)


def widths(target: Target) -> list[int]:
    """Row widths that between them reach every entry of every table."""
    found = {
        schedule.cols - (_COLS_A_VECTOR + 1) * (kind == "ragged")
        for table in TABLES[target.vendor].values()
        for kind, schedules in table.items()
        for schedule in schedules
        if schedule.tier == "resident"
    }
    return sorted({*found, 2 * max(found), 2 * max(found) + 1})


def alternatives(target: Target, default: Schedule, sums: int) -> list[Schedule]:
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
    found = [s for s in found if s.threads * s.groups(target, sums) % target.lanes == 0]
    if sums and default.tier == "resident":
        options = [(True, False), (False, True), (True, True)]
        found += [s._replace(prefetch=p, shared_sums=m) for s in found for p, m in options]
    elif default.prefetch:
        found += [s._replace(prefetch=True) for s in found]
    return list(dict.fromkeys(found))
