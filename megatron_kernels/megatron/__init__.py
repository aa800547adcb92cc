"""All knowledge of Megatron's forks and apex. docs/architecture.md says how to add to it."""

import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType

from megatron_kernels import settings
from megatron_kernels.errors import MegatronKernelsError

from . import accumulation, choices, core, dry_run, fixes, model, stand_ins, startup
from .attention import flash, softmax
from .forks import fork_on_path
from .patching import ALL_KERNELS, Patch, StandIn, guards, importing, originals, patches, record

__all__ = ["NAMES", "install"]

DISABLE = "MEGATRON_KERNELS_DISABLE"
ENABLE = "MEGATRON_KERNELS_ENABLE"
TRUST = "MEGATRON_KERNELS_TRUST"

# Patches of one module are applied in this order.
_PARTS = (softmax, model, flash, core, accumulation, stand_ins, fixes, startup, dry_run)
_PATCHES: list[Patch | StandIn] = [patch for part in _PARTS for patch in part.PATCHES]
# A fusion across two layers could be seen from between them, so this name has no patch.
_RETIRED = "next-norm"
_KERNELS = (*choices.FUSIONS, *choices.SHORTCUTS, _RETIRED, stand_ins.extensions.OUR_KERNELS)
NAMES = tuple(dict.fromkeys([*_KERNELS, *(patch.name for patch in _PATCHES)]))
OPT_IN = (*choices.OPT_IN, "rope-angles", "fp32-positions", "adamw-on-resume")

_finder = importing.Finder()


def install(
    *, disable: Iterable[str] = (), enable: Iterable[str] = (), trust: Iterable[str] = ()
) -> None:
    """Makes an unmodified Megatron fork use these kernels. Call it before importing `megatron`.

    `disable` names patches to leave out ("kernels" is every fused kernel), `enable` those that
    are off by default, and `trust` those to apply even to code that has been edited. They add to
    MEGATRON_KERNELS_DISABLE, _ENABLE and _TRUST, and to earlier calls. Each patch is applied when
    the module that it changes is imported.
    """
    disabled = record.disabled | _names(disable, DISABLE, (*NAMES, ALL_KERNELS))
    enabled = record.enabled | _names(enable, ENABLE, OPT_IN)
    trusted = record.trusted | _names(trust, TRUST, NAMES)
    if ALL_KERNELS in disabled:
        disabled |= set(_KERNELS).difference(choices.NOT_OUR_KERNELS)
    installed = _finder in sys.meta_path
    asked = disabled, enabled, trusted
    if installed and asked == (record.disabled, record.enabled, record.trusted):
        return
    if "megatron" in sys.modules and (installed or fork_on_path()):
        raise MegatronKernelsError(
            "megatron is already imported; call megatron_kernels.install() before that import, "
            "or start the script with `megatron-kernels run`"
        )
    record.disabled, record.enabled, record.trusted = asked
    record.off = disabled | (set(OPT_IN) - enabled)
    record.applied -= record.off  # of which the specs may have checked some
    if installed:
        return
    for patch in _PATCHES:
        if isinstance(patch, StandIn):
            alike = [p for p in _PATCHES if isinstance(p, StandIn) and p.module == patch.module]
            _finder.suppliers[patch.module] = partial(patches.loader_for, alike)
        else:
            _finder.after_import[patch.module] = _patch_module
    for code in guards.known:
        module_name = code.partition(":")[0]
        for each in (module_name, module_name.rpartition(".")[0]):  # its package exports it
            _finder.after_import[each] = _patch_module
    sys.meta_path.insert(0, _finder)
    for name in _finder.after_import:
        if module := sys.modules.get(name):
            _patch_module(module)


def _patch_module(module: ModuleType) -> None:
    if module.__name__.startswith("megatron."):
        originals.remember(module)
    for patch in _PATCHES:
        if isinstance(patch, Patch) and patch.module == module.__name__:
            patches.apply(patch, module)


def _names(given: Iterable[str], setting: str, valid: tuple[str, ...]) -> set[str]:
    listed = " ".join([given] if isinstance(given, str) else given)
    words = settings.words(f"{listed} {settings.text(setting)}")
    action = setting.rpartition("_")[2].lower()
    return {settings.choose(f"a patch to {action}", word, valid) for word in words}
