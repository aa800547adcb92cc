"""bigscience-workshop's fork of Megatron-DeepSpeed, and TurkuNLP's, which descends from it."""

from . import attention, choices, fixes, head, layer

PATCHES = [patch for part in (attention, layer, head, choices, fixes) for patch in part.PATCHES]
