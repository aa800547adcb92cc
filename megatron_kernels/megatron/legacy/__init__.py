"""What both families of Megatron-DeepSpeed have inherited from the Megatron-LM of 2021."""

from . import accumulation, checkpoints, gradients, layer, norms, positions, start
from .converters import PATCHES as CONVERTERS

__all__ = ["CONVERTERS", "PATCHES"]

_PARTS = (norms, layer, accumulation, gradients, positions, checkpoints, start)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
