"""The conventions that matter in these forks. legacy/record.py settles them."""

from collections.abc import Iterator

from megatron_kernels.megatron.legacy import record
from megatron_kernels.megatron.patching import Job


def _of_job(job: Job) -> Iterator[record.Choice]:
    yield from record.order_of_qkv(job, may_reorder=False)
    for choice in record.precision_of_positions(job):
        # The checkpoint holds the rotary frequencies, rounded or not, and fp32 keeps them so.
        yield choice._replace(is_in_weights=choice.forks == "fp32")


PATCHES = record.patches(_of_job)
