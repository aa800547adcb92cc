"""Repairs of the forks, and of what stops them on a current stack."""

from . import adamw, argonne, bigscience, checkpoints, common, deepspeedai, positions, rope, workers

_PARTS = (rope, positions, common, checkpoints, bigscience, deepspeedai, adamw, argonne, workers)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
