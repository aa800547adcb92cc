"""All knowledge of Megatron's forks and apex. Each module lists its own patches in PATCHES."""

import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType

from megatron_kernels import settings
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron import fixes, patching, stand_ins, startup, usage
from megatron_kernels.megatron.fusions import (
    activations,
    attention,
    cross_entropy,
    dropout_add,
    norms,
    rotary,
    softmax,
)
from megatron_kernels.megatron.patching import Patch, StandIn, importing, record

__all__ = ["NAMES", "install"]

DISABLE = "MEGATRON_KERNELS_DISABLE"
ENABLE = "MEGATRON_KERNELS_ENABLE"

# Patches of one module are applied in this order.
_PATCHES: tuple[Patch | StandIn, ...] = (
    *softmax.PATCHES,
    *norms.PATCHES,
    *activations.PATCHES,
    *dropout_add.PATCHES,
    *cross_entropy.PATCHES,
    *rotary.PATCHES,
    *attention.PATCHES,
    *stand_ins.PATCHES,
    *fixes.PATCHES,
    *startup.PATCHES,
)
NAMES = tuple(dict.fromkeys(patch.name for patch in _PATCHES))
OPT_IN = ("sdpa", "rope-angles", "adamw-on-resume")
_ALL_KERNELS = "kernels"

_finder = importing.Finder()


def install(*, disable: Iterable[str] = (), enable: Iterable[str] = ()) -> None:
    """Makes an unmodified Megatron fork use these kernels. Call it before importing `megatron`.

    `disable` names patches to leave out ("kernels" is every fused kernel), and `enable` those
    that are off by default. They add to MEGATRON_KERNELS_DISABLE and MEGATRON_KERNELS_ENABLE, and
    to earlier calls. Each patch is applied when the module that it changes is imported.
    """
    disabled = record.disabled | _names(disable, DISABLE, (*NAMES, _ALL_KERNELS))
    enabled = record.enabled | _names(enable, ENABLE, OPT_IN)
    if _ALL_KERNELS in disabled:
        disabled |= set(usage.KERNELS)
    installed = _finder in sys.meta_path
    if installed and (disabled, enabled) == (record.disabled, record.enabled):
        return
    if "megatron" in sys.modules and (installed or patching.fork_on_path()):
        raise MegatronKernelsError(
            "megatron is already imported; call megatron_kernels.install() before that import, "
            "or start the script with `megatron-kernels run`"
        )
    record.disabled, record.enabled = disabled, enabled
    record.off = disabled | (set(OPT_IN) - enabled)
    if installed:
        return
    for patch in _PATCHES:
        if isinstance(patch, StandIn):
            _finder.suppliers[patch.module] = partial(patching.loader_for, patch)
        else:
            _finder.after_import[patch.module] = _patch_module
    sys.meta_path.insert(0, _finder)
    for name in _finder.after_import:
        if module := sys.modules.get(name):
            _patch_module(module)


def _patch_module(module: ModuleType) -> None:
    for patch in _PATCHES:
        if isinstance(patch, Patch) and patch.module == module.__name__:
            patching.apply(patch, module)


def _names(given: Iterable[str], setting: str, valid: tuple[str, ...]) -> set[str]:
    listed = " ".join([given] if isinstance(given, str) else given)
    words = settings.words(f"{listed} {settings.text(setting)}")
    action = "disable" if setting == DISABLE else "enable"
    return {settings.choose(f"a patch to {action}", word, valid) for word in words}
