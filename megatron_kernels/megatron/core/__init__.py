"""megatron-core, and Megatron-LM's training loop around it."""

from . import (
    attention,
    fusions,
    head,
    ignored,
    loss,
    masks,
    norms,
    offload,
    optimizer,
    sums,
    training,
)

_PARTS = (
    *(masks, sums, ignored, offload),
    *(norms, fusions, attention, loss, head, optimizer, training),
)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
