"""Repairs of the forks, and of what stops them on a current stack."""

from megatron_kernels.megatron.fixes import (
    adamw,
    argonne,
    bigscience,
    checkpoints,
    common,
    deepspeedai,
    workers,
)
from megatron_kernels.megatron.fixes.hazards import HAZARDS
from megatron_kernels.megatron.patching import Patch, StandIn

__all__ = ["HAZARDS", "PATCHES"]

PATCHES: tuple[Patch | StandIn, ...] = (
    *common.PATCHES,
    *checkpoints.PATCHES,
    *bigscience.PATCHES,
    *deepspeedai.PATCHES,
    *adamw.PATCHES,
    *argonne.PATCHES,
    *workers.PATCHES,
)
