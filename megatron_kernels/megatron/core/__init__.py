"""megatron-core, and Megatron-LM's training loop around it."""

from . import attention, fusions, head, loss, norms, optimizer, training

_PARTS = (norms, fusions, attention, loss, head, optimizer, training)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
