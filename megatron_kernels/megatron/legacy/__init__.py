"""What both families of Megatron-DeepSpeed have inherited from the Megatron-LM of 2021."""

from . import accumulation, checkpoints, hazards, layer, norms, positions, start

_PARTS = (norms, layer, accumulation, positions, checkpoints, hazards, start)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
