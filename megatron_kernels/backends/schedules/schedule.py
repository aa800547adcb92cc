"""How a kernel lays threads over a row. csrc/common/schedule.h is the C++ side."""

from typing import Literal, NamedTuple

from megatron_kernels.backends.base import Target

COLS_A_VECTOR = 8  # 16 bytes of a 16-bit type; fp32 rows take twice the vectors
_NVIDIA_REGISTERS = 65536  # on a multiprocessor
_REDUCTION_BYTES = 1024  # of shared memory, at most


class Schedule(NamedTuple):
    threads: int  # how many threads share a row
    vectors: int  # how many vectors each thread holds
    registers: int = 0  # a thread's budget on NVIDIA, which sets the occupancy; 0 for no limit
    prefetch: bool = False  # load the next row before working on this one
    shared_sums: bool = False  # keep column sums in shared memory, as far as they fit
    tier: Literal["resident", "streamed", "tiled"] = "resident"

    def __str__(self) -> str:
        """Returns the schedule's name in library labels and tuning files."""
        words = [f"{self.tier}{self.threads}x{self.vectors}"]
        if self.prefetch:
            words.append("prefetch")
        if self.shared_sums:
            words.append("shared")
        if self.registers:
            words.append(f"r{self.registers}")
        return "-".join(words)

    @property
    def cols(self) -> int:
        """The columns that a group of threads holds in its registers at once."""
        return self.threads * self.vectors * COLS_A_VECTOR

    @property
    def reach(self) -> str:
        """The widest row that this schedule can take, as tuning files spell it."""
        return str(self.cols) if self.tier == "resident" else "any"

    def groups(self, target: Target, sums: int) -> int:
        """Returns how many rows share a block. Narrow rows do, as tiny blocks limit occupancy."""
        groups = max(1, max(128, 4 * target.lanes) // self.threads)
        # Groups add up their column sums in shared memory, which must hold them all.
        while groups > 1 and groups * sums * self.cols * 4 > target.shared_bytes - _REDUCTION_BYTES:
            groups //= 2
        return groups

    def instance(self, target: Target, width: int, ragged: bool, sums: int, warps: int = 0) -> str:
        """The C++ type, for vectors of `width` elements and a kernel with `sums` column sums.

        The compiler must leave room for `warps` on a multiprocessor.
        """
        vectors = self.vectors * COLS_A_VECTOR // width
        groups = self.groups(target, sums)
        block = self.threads * groups
        min_blocks = warps * target.lanes // block
        if self.registers and target.vendor == "nvidia":
            min_blocks = _NVIDIA_REGISTERS // (block * self.registers)
        fitting = (target.shared_bytes - _REDUCTION_BYTES) // (block * width * 4)
        shared_sums = min(sums * vectors, fitting) if self.shared_sums else 0
        numbers = (self.threads, vectors, width, ragged, groups, max(min_blocks, 1))
        values = ", ".join(str(int(n)) for n in (*numbers, shared_sums, self.prefetch))
        return f"Schedule<{self.tier}, {values}>"


class Table(NamedTuple):
    """A kernel's schedules for each kind of row. A row takes the first one that holds it."""

    aligned: list[Schedule]  # 16-bit rows of whole vectors
    fp32: list[Schedule]  # rows of whole vectors, in a call with an fp32 tensor
    ragged: list[Schedule]  # rows of an odd width, or in a misaligned tensor
