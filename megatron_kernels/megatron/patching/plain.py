"""The one rule that says whether we may skip a module's or a function's own code.

It is asked on every call, since hooks and adapters come and go while a model trains.
"""

from collections.abc import Container
from typing import Any

import torch

from megatron_kernels import torch_private
from megatron_kernels.megatron.patching import guards
from megatron_kernels.megatron.patching.session import Session

# Hooks from these modules change no value: DeepSpeed's, and core's that gathers parameters.
_GATHERER = "megatron.core.distributed.distributed_data_parallel"
_BOOKKEEPERS = ("deepspeed.runtime.", "deepspeed.profiling.", "deepspeed.utils.nvtx", _GATHERER)
_TENSORS = (torch.nn.Parameter, torch.Tensor)


def is_forks(session: Session, function: object, patch: str, module: str, name: str) -> bool:
    """Says whether the function that the fork would call is still the one that `module` defines."""
    is_original = session.originals.has(function, module, name)
    return is_original or session.decline(patch, f"the script has replaced {module}.{name}")


def is_plain(session: Session, child: Any, patch: str, *classes: str) -> bool:
    """Says whether a patch may compute what `child` would, without calling it."""
    if why := obstacle(session, child, patch, classes):
        is_module = isinstance(child, torch.nn.Module)
        return session.decline(patch, why, child if is_module else None)
    # ZeRO-3 gathers a parameter only for a call of its own module.
    is_sharded = hasattr(child._parameters.get("weight"), "ds_id")
    return not is_sharded or session.decline(patch, "--zero-stage 3")


def is_stock(session: Session, module: Any, patch: str, *classes: str) -> bool:
    """Says whether a module is of one of these classes, with known code and plain parameters.

    Unlike `is_plain`, it allows hooks and wrappers: the module has been called, so they do run.
    """
    why = _other_code(session, module, patch, classes)
    return not why or session.decline(patch, why, module)


def wait_for_parameters(module: torch.nn.Module) -> None:
    """Runs the hook of core's --overlap-param-gather, for a module that will not be called."""
    for hook in torch_private.hooks_of(module):
        if getattr(hook, "__module__", None) == _GATHERER:
            hook(module, ())  # type: ignore[operator]


def obstacle(session: Session, child: Any, patch: str, classes: Container[str]) -> str | None:
    """Returns why `child` is not a plain module of one of these classes, or None."""
    if why := _other_code(session, child, patch, classes):
        return why
    cls = type(child)
    if "forward" in child.__dict__ or (
        cls.__dict__.get("forward") is not session.originals.attribute(cls, "forward")
    ):
        return "its forward has been replaced"
    for hook in torch_private.hooks_of(child):
        if not str(getattr(hook, "__module__", "")).startswith(_BOOKKEEPERS):
            return "it has a hook"
    return None


def unknown_code(session: Session, patch: str, module: str, *names: str) -> str | None:
    """Returns why some code that the model has turned out to use is not known, or None."""
    studies, key = session.originals.studies, (patch, module, names)
    if key not in studies:
        found = guards.mismatch(module, *names, trusted=patch in session.options.trusted)
        studies[key] = found and str(found)
    return studies[key]


def _other_code(session: Session, module: Any, patch: str, classes: Container[str]) -> str | None:
    """Returns why a module's class, methods or parameters are not the known ones, or None.

    A parametrization changes the class, as a wrapper does.
    """
    cls: Any = type(module)
    if cls.__name__ not in classes:
        return f"its class is {cls.__name__}"
    studies = session.originals.studies
    if (patch, cls) not in studies:
        methods = {name for name, value in vars(cls).items() if callable(value)}
        studies[patch, cls] = _unknown_class(session, cls, patch), methods - {"forward"}
    unknown, helpers = studies[patch, cls]
    if unknown:
        return unknown
    if not helpers.isdisjoint(module.__dict__):
        return "one of its methods has been replaced"
    for parameter in module._parameters.values():
        if parameter is not None and type(parameter) not in _TENSORS:
            return f"it has a parameter of class {type(parameter).__name__}"
    return None


def _unknown_class(session: Session, cls: type, patch: str) -> str | None:
    if cls in session.originals.vouched:
        return None
    module, name = cls.__module__, cls.__qualname__
    code = next((c for c in (f"{name}.forward", name) if f"{module}:{c}" in guards.known), None)
    return unknown_code(session, patch, module, code) if code else f"its class is {module}.{name}"
