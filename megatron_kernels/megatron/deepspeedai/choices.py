"""The conventions that matter in these forks. legacy/record.py settles them."""

from collections.abc import Iterator

from megatron_kernels.megatron.legacy import positions, record
from megatron_kernels.megatron.patching import Job


def of_job(job: Job) -> Iterator[record.Choice]:
    yield from record.order_of_qkv(job, may_reorder=not job.option("ds_sequence_parallel_fpdt"))
    yield from record.precision_of_positions(job)
    if positions.kind(job) != "rotary":
        return
    is_split, has_tables = job.option("ds_sequence_parallel_size", 1) > 1, positions.has_tables()
    uses_tables = positions.are_outside(job) or is_split or job.option("force_ds_sequence_parallel")
    rotary = "cosines" if has_tables and not uses_tables else "angles"
    yield record.Choice("rotary", rotary, "angles", "rope-angles", ("angles",))
    offsets = "rank" if is_split and not has_tables else "sequence"
    yield record.Choice("offsets", offsets, "sequence", "rope-offsets", ("sequence",))


PATCHES = record.patches(of_job)
