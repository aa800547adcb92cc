"""deepspeedai's fork of Megatron-DeepSpeed, and argonne-lcf's, which descends from it."""

from . import (
    adamw,
    argonne,
    attention,
    choices,
    documents,
    fixes,
    flash,
    head,
    hf_converter,
    layer,
    linear,
    rope,
    rotary,
    sequence,
)

_FUSED = (linear, rotary, attention, layer, head, flash)
_FIXES = (choices, rope, documents, sequence, fixes, adamw, argonne, hf_converter)
PATCHES = [patch for part in (*_FUSED, *_FIXES) for patch in part.PATCHES]
