"""What is around any fork: apex, compiled extensions, torch's loaders, launchers and workers."""

from . import apex, checkpoint_types, extensions, launch, load_errors, workers

_PARTS = (extensions, apex, launch, checkpoint_types, load_errors, workers)
PATCHES = [patch for part in _PARTS for patch in part.PATCHES]
