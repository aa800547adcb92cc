"""Repairs of the forks, and of what stops them on a current stack."""

from megatron_kernels.megatron.fixes import bigscience, common, deepspeedai, workers
from megatron_kernels.megatron.fixes.hazards import HAZARDS

__all__ = ["HAZARDS", "PATCHES"]

PATCHES = (*common.PATCHES, *bigscience.PATCHES, *deepspeedai.PATCHES, *workers.PATCHES)
