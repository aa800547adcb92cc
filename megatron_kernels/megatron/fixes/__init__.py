"""Repairs of the forks, and of what stops them on a current stack."""

from megatron_kernels.megatron.fixes import (
    adamw,
    argonne,
    bigscience,
    checkpoints,
    common,
    deepspeedai,
    hazards,
    positions,
    rope,
    workers,
)
from megatron_kernels.megatron.patching import Patch, StandIn

__all__ = ["HAZARDS", "PATCHES"]

HAZARDS = (*positions.HAZARDS, *hazards.HAZARDS)
PATCHES: tuple[Patch | StandIn, ...] = (
    *rope.PATCHES,
    *positions.PATCHES,
    *common.PATCHES,
    *checkpoints.PATCHES,
    *bigscience.PATCHES,
    *deepspeedai.PATCHES,
    *adamw.PATCHES,
    *argonne.PATCHES,
    *workers.PATCHES,
)
