"""Which schedule a kernel gets for a row, from a file of tables for each vendor.

The tables are finite, so `build` can cover them, and a changing sequence length compiles once for
each entry at most. Every vendor names every table itself.

Odd causal rows next to a power of two take five vectors a thread, which halves a row's warps. Up to
1024 keys, several rows of a softmax with dropout (on AMD, also with no mask) share a warp, and with
it the instructions that each row needs once. On wide rows, the column sums of a norm's backward
move to shared memory where they would spill.
"""

import itertools

from megatron_kernels.backends.base import Target
from megatron_kernels.backends.schedules import amd, intel, nvidia
from megatron_kernels.backends.schedules.schedule import COLS_A_VECTOR, Schedule, Table

__all__ = [
    "TABLES",
    "Schedule",
    "Table",
    "alternatives",
    "default_schedule",
    "least_warps",
    "widths",
]

TABLES = {"nvidia": nvidia.TABLES, "amd": amd.TABLES, "intel": intel.TABLES}

_THREADS = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 192, 384, 768)  # that the tuner tries
_MAX_VECTORS = 8


def default_schedule(target: Target, table: str, kind: str, span: int) -> Schedule:
    """Returns a table's first schedule that holds `span` columns. `kind` is a field of Table."""
    tables = TABLES[target.vendor]
    if table not in tables:
        raise LookupError(
            f"there is no schedule table {table!r} for {target.vendor}: add one to "
            f"megatron_kernels/backends/schedules/{target.vendor}.py"
        )
    schedules: list[Schedule] = getattr(tables[table], kind)
    return next(s for s in schedules if s.tier != "resident" or span <= s.cols)


def least_warps(target: Target, label: str) -> int:
    """Returns how many warps of this kernel the compiler must leave room for, or 0."""
    return amd.GFX90A_WAVES.get(label, 0) if target.arch == "gfx90a" else 0


def widths(target: Target) -> list[int]:
    """Row widths that between them reach every entry of every table."""
    found: set[int] = set()
    for table in TABLES[target.vendor].values():
        found |= {s.cols for s in table.aligned + table.fp32 if s.tier == "resident"}
        # The widest odd row that fits wherever in a vector it starts.
        found |= {s.cols - COLS_A_VECTOR - 1 for s in table.ragged if s.tier == "resident"}
    return sorted({*found, 2 * max(found), 2 * max(found) + 1})


def alternatives(target: Target, default: Schedule, sums: int) -> list[Schedule]:
    """Returns `default`, followed by the schedules that can stand in for it."""
    found = [default, *(Schedule(t, v, tier=default.tier) for t, v in _shapes(target, default))]
    found = [s for s in found if s.threads * s.groups(target, sums) % target.lanes == 0]
    if sums and default.tier == "resident":
        options = [(True, False), (False, True), (True, True)]
        found += [s._replace(prefetch=p, shared_sums=m) for s in found for p, m in options]
    elif default.prefetch:
        found += [s._replace(prefetch=True) for s in found]
    by_name: dict[str, Schedule] = {}
    for schedule in found:
        by_name.setdefault(str(schedule), schedule)
    return list(by_name.values())


def _shapes(target: Target, default: Schedule) -> list[tuple[int, int]]:
    """Returns the (threads, vectors) pairs to try in place of the default's.

    For a resident schedule they hold as many columns. For any other they are its neighbours.
    """
    threads = [t for t in _THREADS if t <= target.max_threads]
    if default.tier == "resident":
        total = default.threads * default.vectors
        return [(t, total // t) for t in threads if total % t == 0 and total // t <= _MAX_VECTORS]
    near = [t for t in threads if t in (default.threads // 2, 2 * default.threads)]
    vectors = (1, 2, 4) if default.vectors > 1 else (1,)
    return list(itertools.product([default.threads, *near], vectors))
