"""Repairs of the forks, and of what stops them on a current stack."""

from . import (
    adamw,
    argonne,
    bigscience,
    checkpoints,
    common,
    deepspeedai,
    hf_converter,
    positions,
    rope,
    untied_converter,
    workers,
)

_PARTS = (
    rope,
    positions,
    common,
    checkpoints,
    bigscience,
    deepspeedai,
    adamw,
    argonne,
    workers,
    hf_converter,
    untied_converter,
)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
