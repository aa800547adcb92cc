"""megatron-core, and Megatron-LM's training loop around it."""

from . import (
    attention,
    experts,
    fusions,
    head,
    ignored,
    loss,
    masks,
    norms,
    offload,
    optimizer,
    prediction,
    promises,
    qk_norm,
    rotary,
    sums,
    training,
)

_PARTS = (
    *(masks, sums, ignored, offload),
    *(norms, fusions, rotary, qk_norm, attention, experts),
    *(loss, head, prediction, promises, optimizer, training),
)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
