"""Modules that the forks import and the machine lacks: apex, and the compiled extensions."""

from megatron_kernels.megatron.patching import Patch, StandIn
from megatron_kernels.megatron.stand_ins import apex, extensions

PATCHES: tuple[Patch | StandIn, ...] = (*extensions.PATCHES, *apex.PATCHES)
