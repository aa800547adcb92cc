"""deepspeedai's fork of Megatron-DeepSpeed, and argonne-lcf's, which descends from it."""

from . import (
    adamw,
    argonne,
    attention,
    fixes,
    flash,
    head,
    hf_converter,
    layer,
    linear,
    rope,
    rotary,
)
from .untied_converter import PATCHES as CONVERTERS

__all__ = ["CONVERTERS", "PATCHES"]

_FUSED = (linear, rotary, attention, layer, head, flash)
_FIXES = (rope, fixes, adamw, argonne, hf_converter)
PATCHES = [patch for part in (*_FUSED, *_FIXES) for patch in part.PATCHES]
