"""Repairs of the forks, and of what stops them on a current stack."""

from megatron_kernels.megatron.fixes import common, workers

PATCHES = (*common.PATCHES, *workers.PATCHES)
