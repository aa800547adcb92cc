"""bigscience-workshop's fork of Megatron-DeepSpeed, and TurkuNLP's, which descends from it."""

from . import attention, fixes, head, layer

PATCHES = [patch for part in (attention, layer, head, fixes) for patch in part.PATCHES]
