"""The lists of schedules that suit more than one vendor."""

from megatron_kernels.backends.schedules.schedule import Schedule, Table

# It ends every list of resident schedules, and takes the rows that are too wide for them.
STREAMED = Schedule(threads=512, vectors=1, tier="streamed")

# For kernels that need many registers for each vector, as all do in fp32.
TWO_VECTORS = [
    Schedule(threads=16, vectors=1),
    Schedule(threads=32, vectors=2),
    Schedule(threads=64, vectors=2),
    Schedule(threads=128, vectors=2),
    Schedule(threads=256, vectors=2),
    Schedule(threads=512, vectors=2),
    Schedule(threads=1024, vectors=2),
    STREAMED,
]

# A ragged row may need one vector more than its width suggests. With three vectors a thread, the
# odd widths next to a power of two are well inside an entry.
RAGGED = [
    Schedule(threads=16, vectors=3),
    Schedule(threads=64, vectors=3),
    Schedule(threads=128, vectors=3),
    Schedule(threads=256, vectors=3),
    Schedule(threads=512, vectors=3),
    Schedule(threads=768, vectors=3),
    STREAMED,
]
# Half of a causal row is skipped, so what each warp does once a row weighs twice as much. Next to
# a power of two, five vectors a thread take half the warps.
RAGGED_CAUSAL = [
    Schedule(threads=16, vectors=3),
    Schedule(threads=32, vectors=5),
    Schedule(threads=64, vectors=3),
    Schedule(threads=64, vectors=5),
    Schedule(threads=128, vectors=3),
    Schedule(threads=128, vectors=5),
    Schedule(threads=256, vectors=3),
    Schedule(threads=256, vectors=5),
    Schedule(threads=512, vectors=3),
    Schedule(threads=768, vectors=3),
    STREAMED,
]
RAGGED_WITH_SUMS = [
    Schedule(threads=16, vectors=3),
    Schedule(threads=64, vectors=3),
    Schedule(threads=128, vectors=3),
    Schedule(threads=256, vectors=3),
    Schedule(threads=512, vectors=3, shared_sums=True),
    Schedule(threads=768, vectors=3, shared_sums=True),
    STREAMED,
]


# Heads of 64, 128 and 256 features, with one vector a thread.
_HEADS = [*(Schedule(threads, vectors=1) for threads in (8, 16, 32)), STREAMED]
HEADS = Table(aligned=_HEADS, fp32=_HEADS, ragged=_HEADS[2:])


def any_row(schedule: Schedule) -> Table:
    """The table of a kernel that has one tiled or streamed schedule for every width and kind."""
    return Table(aligned=[schedule], fp32=[schedule], ragged=[schedule])
