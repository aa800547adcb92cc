"""megatron-core, and Megatron-LM's training loop around it.

Only provider.py imports megatron.core, so everything else here works without it.
"""

from . import attention, fusions, head, norms, optimizer, training

_PARTS = (norms, fusions, attention, head, optimizer, training)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
