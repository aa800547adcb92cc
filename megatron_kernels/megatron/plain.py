"""The one rule that says whether we may skip a module's or a function's own code.

It is asked on every call, since hooks and adapters come and go while a model trains.
"""

import functools
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch

from megatron_kernels import torch_private
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, guards, originals, record

# The engine's, ZeRO's and the flops profiler's hooks change no value.
_GATHERER = "megatron.core.distributed.distributed_data_parallel"
_BOOKKEEPERS = ("deepspeed.runtime.", "deepspeed.profiling.", "deepspeed.utils.nvtx", _GATHERER)
_TENSORS = (torch.nn.Parameter, torch.Tensor)

# For the summary: why a patch has stepped back from a module, and from a replaced function.
left_alone: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()
replaced_code: dict[str, str] = {}
_vouched: "weakref.WeakSet[type]" = weakref.WeakSet()


def vouch_for(cls: type) -> None:
    """Makes a class known that is not the fork's, and so has no fingerprint."""
    _vouched.add(cls)
    originals.remember(cls)


def forget_fork() -> None:
    """Lets go of the fork's modules, and of the tensors in them, before it is imported anew."""
    originals.forget()
    _study.cache_clear()


def holds(patch: str) -> bool:
    """Says whether a patch was applied, and no script has since replaced code that it skips."""
    if patch not in record.applied or patch in record.refused:
        return False
    if code := originals.replaced(patch):
        replaced_code[patch] = code
    return code is None


def substitute(patch: str, owner: object, name: str, ours: Callable[..., Any]) -> Edit:
    """Returns an edit that calls `ours` in place of a function for as long as the patch holds."""

    def choose(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return (ours if holds(patch) else theirs)(*args, **kwargs)

    return patching.wrap(owner, name, choose)


def is_forks(function: object, patch: str, module: str, name: str) -> bool:
    """Says whether the function that the fork would call is still the one that `module` defines."""
    if not originals.is_original(function, module, name):
        replaced_code[patch] = f"{module}.{name}"
        return False
    return True


def is_plain(child: Any, patch: str, *classes: str) -> bool:
    """Says whether a patch may compute what `child` would, without calling it."""
    if why := obstacle(child, patch, classes):
        return leave(child, patch, why)
    # ZeRO-3 gathers a parameter only for a call of its own module.
    return not hasattr(child._parameters.get("weight"), "ds_id")


def is_stock(module: Any, patch: str, *classes: str) -> bool:
    """Says whether a module is of one of these classes, with known code and plain parameters.

    Unlike `is_plain`, it allows hooks and wrappers: the module has been called, so they do run.
    """
    why = _other_code(module, patch, classes)
    return not why or leave(module, patch, why)


def is_parameter_gather(hook: object) -> bool:
    """Says whether this hook of megatron-core must run before its module's weights are read."""
    return getattr(hook, "__module__", None) == _GATHERER


def leave(module: Any, patch: str, why: str) -> bool:
    """Notes for the summary that a patch steps back, and returns False."""
    if isinstance(module, torch.nn.Module):
        left_alone.setdefault(module, {})[patch] = why
    else:
        replaced_code[patch] = getattr(module, "__qualname__", repr(module))
    return False


def obstacle(child: Any, patch: str, classes: Container[str]) -> str | None:
    """Returns why `child` is not a plain module of one of these classes, or None."""
    if why := _other_code(child, patch, classes):
        return why
    cls = type(child)
    if "forward" in child.__dict__ or (
        cls.__dict__.get("forward") is not originals.attribute(cls, "forward")
    ):
        return "its forward has been replaced"
    for hook in torch_private.hooks_of(child):
        if not str(getattr(hook, "__module__", "")).startswith(_BOOKKEEPERS):
            return "it has a hook"
    return None


def _other_code(module: Any, patch: str, classes: Container[str]) -> str | None:
    """Returns why a module's class, methods or parameters are not the known ones, or None.

    A parametrization changes the class, as a wrapper does.
    """
    cls: Any = type(module)
    if cls.__name__ not in classes:
        return f"its class is {cls.__name__}"
    unknown, helpers = _study(cls, patch in record.trusted)
    if unknown:
        return unknown
    if not helpers.isdisjoint(module.__dict__):
        return "one of its methods has been replaced"
    for parameter in module._parameters.values():
        if parameter is not None and type(parameter) not in _TENSORS:
            return f"it has a parameter of class {type(parameter).__name__}"
    return None


@functools.cache
def _study(cls: Any, trusted: bool) -> tuple[str | None, frozenset[str]]:
    """Returns why the code of a class is not known, if so, and its methods beside forward."""
    helpers = frozenset(name for name, value in vars(cls).items() if callable(value)) - {"forward"}
    if cls in _vouched:
        return None, helpers
    module, name = cls.__module__, cls.__qualname__
    code = next((c for c in (f"{name}.forward", name) if f"{module}:{c}" in guards.known), None)
    if code is None:
        return f"its class is {module}.{name}", helpers
    found = guards.mismatch(module, code, trusted=trusted)
    return (str(found) if found else None), helpers


vouch_for(torch.nn.Dropout)
