"""All knowledge of Megatron's forks and apex. docs/architecture.md says how to add to it."""

import sys
from collections.abc import Iterable
from functools import partial
from types import ModuleType

from megatron_kernels import settings
from megatron_kernels.errors import MegatronKernelsError, SettingError

from . import bigscience, core, deepspeedai, environment, legacy
from .fused.loss import LINEAR
from .patching import Fusion, Options, Patch, Session, StandIn, forks, guards, importing, patches
from .patching.session import STARTUP_CHECK
from .startup import summary

__all__ = ["NAMES", "install"]

ALL_KERNELS = "kernels"  # as a name to disable
ATTENTIONS = ("auto", "softmax", "sdpa")

_ANYWHERE = [*environment.PATCHES, *legacy.CONVERTERS]
# Patches of one module are applied in this order.
_FAMILIES: dict[str, list[Patch | StandIn]] = {
    "deepspeedai": [*_ANYWHERE, *legacy.PATCHES, *deepspeedai.PATCHES],
    "bigscience": [*_ANYWHERE, *legacy.PATCHES, *bigscience.PATCHES],
    "core": [*_ANYWHERE, *core.PATCHES],
}
PATCHES = list(dict.fromkeys(patch for family in _FAMILIES.values() for patch in family))
FUSIONS = [patch for patch in PATCHES if isinstance(patch, Fusion)]
NAMES = (*dict.fromkeys(patch.name for patch in (*FUSIONS, *PATCHES)), STARTUP_CHECK)
OPT_IN = ("linear-cross-entropy", "given-options")
# A checkpoint records whether it was trained with these. `enable` applies them to one that is
# too old to say.
FOLLOWING = ("rope-angles", "rope-offsets", "fp32-positions")


def install(
    *,
    attention: str | None = None,
    disable: Iterable[str] = (),
    enable: Iterable[str] = (),
    trust: Iterable[str] = (),
) -> None:
    """Makes an unmodified Megatron fork use these kernels. Call it before importing `megatron`.

    `attention` is as for `run`. `disable` names patches to leave out ("kernels" is every fused
    kernel), `enable` those that are off by default, and `trust` those to apply even to code
    that has been edited. They add to MEGATRON_KERNELS_DISABLE, _ENABLE and _TRUST, and to earlier
    calls. Each patch is applied when the module that it changes is imported.
    """
    options, session = options_for(attention, disable, enable, trust), installed()
    if session and options == session.options:
        return
    if "megatron" in sys.modules and (session or forks.fork_on_path()):
        raise MegatronKernelsError(
            "megatron is already imported; call megatron_kernels.install() before that import, "
            "or start the script with `megatron-kernels run`"
        )
    if session:
        _change(session, options)
    else:
        start(options)


def _change(session: Session, options: Options) -> None:
    """Gives a session more options. It is changed in place, since `verify` may be holding it."""
    off = _switched_off(options)
    # A fusion asks at each call whether it is on. A fix to torch or DeepSpeed does not.
    if made := sorted(session.applied & off - {fusion.name for fusion in FUSIONS}):
        raise SettingError(
            f"{made[0]} has already been applied. Disable it in the first call of install(), or "
            f"with `run --disable {made[0]}`"
        )
    session.options, session.off = options, off
    session.applied -= off


def options_for(
    attention: str | None, disable: Iterable[str], enable: Iterable[str], trust: Iterable[str]
) -> Options:
    """Returns the options that `install` would end up with."""
    given = Options(
        attention and settings.choose("the attention", attention, ATTENTIONS),
        _names(disable, "disable", (*NAMES, ALL_KERNELS)),
        _names(enable, "enable", (*OPT_IN, *FOLLOWING)),
        _names(trust, "trust", NAMES),
    )
    if both := sorted(given.asked_for & given.disabled):
        raise SettingError(f"{both[0]} is both asked for and disabled; leave out one of the two")
    earlier = session.options if (session := installed()) else Options()
    return Options(
        given.attention or earlier.attention,
        earlier.disabled | given.disabled,
        earlier.enabled | given.enabled,
        earlier.trusted | given.trusted,
    )


def _switched_off(options: Options) -> set[str]:
    off = {*options.disabled, *({*OPT_IN} - options.enabled - {LINEAR})}
    if ALL_KERNELS in off:
        off |= {fusion.name for fusion in FUSIONS if not fusion.is_vendors}
    if options.attention == "softmax" or (ALL_KERNELS in off and options.attention != "sdpa"):
        off.add("sdpa")
    return off


def start(options: Options, *, prints_summary: bool = True) -> Session:
    """Installs a session with just these options, in place of any earlier one."""
    if earlier := installed():
        earlier.close()
    session = Session(options, _switched_off(options), start)
    finder, patch_module = importing.Finder(session), partial(_patch_module, session)
    for patch in PATCHES:
        if isinstance(patch, StandIn):
            finder.suppliers[patch.module] = partial(patches.loader_for, session, PATCHES, patch)
        else:
            finder.after_import[patch.module] = patch_module
    for code in guards.known:
        name = code.partition(":")[0]
        for each in (name, name.rpartition(".")[0]):  # the package may export that code too
            finder.after_import[each] = patch_module
    session.cleanup.enter_context(finder)
    for name in finder.after_import:
        if module := sys.modules.get(name):
            patch_module(module)
    if prints_summary:
        summary.expect_any_script(session)
    return session


def installed() -> Session | None:
    """Returns the session of the last `install()`. Its import hook is what keeps it."""
    hooks = (hook for hook in sys.meta_path if isinstance(hook, importing.Finder))
    return next((hook.owner for hook in hooks if isinstance(hook.owner, Session)), None)


def _patch_module(session: Session, module: ModuleType) -> None:
    if module.__name__.startswith("megatron."):
        session.originals.remember(module)
    family = [patch for patch in _FAMILIES[forks.family()] if isinstance(patch, Patch)]
    for patch in family:
        if patch.module == module.__name__:
            patches.apply(session, patch, module)
    if module.__name__ == "megatron":
        # A script may have imported DeepSpeed before it put the fork on the path.
        for patch in family:
            is_missed = patch.module.startswith("deepspeed.") and patch not in session.tried
            if is_missed and patch.module in sys.modules:
                patches.apply(session, patch, sys.modules[patch.module])


def _names(given: Iterable[str], action: str, valid: tuple[str, ...]) -> frozenset[str]:
    listed = " ".join([given] if isinstance(given, str) else given)
    words = settings.words(f"{listed} {settings.text(f'MEGATRON_KERNELS_{action.upper()}')}")
    return frozenset(settings.choose(f"a patch to {action}", word, valid) for word in words)
