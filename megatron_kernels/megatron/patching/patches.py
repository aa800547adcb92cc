"""What a patch is, how one is applied whole or not at all, and the record of what happened."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_kernels.megatron.forks import fork_on_path
from megatron_kernels.megatron.patching import guards, originals
from megatron_kernels.megatron.patching.importing import SupplyingLoader

ALL_KERNELS = "kernels"  # as a name to disable


class Edit(NamedTuple):
    owner: object
    attribute: str
    value: object


@dataclasses.dataclass(frozen=True)
class Patch:
    """A change to one module, made right after its import. Several may share a name.

    `plan` leaves the fork's code alone. It returns the edits (none where they are not needed), or
    raises Mismatch.
    """

    name: str
    module: str
    plan: Callable[[ModuleType], Sequence[Edit]]
    where: str = "forks"  # or "core", of which a fork has its own older one; or "anywhere"

    @classmethod
    def wrapping(cls, name: str, module: str, function: str, wrapper: Any, **where: str) -> "Patch":
        """Returns a patch that only wraps a function, and so has nothing to check."""
        return cls(name, module, lambda found: [wrap(found, function, wrapper)], **where)


@dataclasses.dataclass(frozen=True)
class StandIn:
    """A module that we supply on import if `offered()` is true and no real one exists.

    With `shadows`, it takes the place of a real one too.
    """

    name: str
    module: str
    contents: Callable[[], Mapping[str, object]]
    offered: Callable[[], bool] = fork_on_path
    shadows: bool = False


@dataclasses.dataclass
class Record:
    """Patch names, by what the user asked for and by what came of it in this process."""

    disabled: set[str] = dataclasses.field(default_factory=set)
    enabled: set[str] = dataclasses.field(default_factory=set)
    trusted: set[str] = dataclasses.field(default_factory=set)
    off: set[str] = dataclasses.field(default_factory=set)
    applied: set[str] = dataclasses.field(default_factory=set)
    refused: dict[str, str] = dataclasses.field(default_factory=dict)
    in_worker: bool = False  # a DataLoader worker is silent, since its parent has warned


record = Record()


def apply(patch: Patch, module: ModuleType, needs_edits: bool = True) -> None:
    if patch.name in record.off or patch.where == ("core" if fork_on_path() else "forks"):
        return
    if "__getattr__" in vars(module) and module.__name__.startswith("megatron.core."):
        return  # an old name, which forwards to a module that has its own patch
    try:
        with guards.planning(patch.name in record.trusted) as skipped:
            edits = patch.plan(module)
    except (guards.Mismatch, AttributeError) as error:
        record.refused[patch.name] = str(error)
        remedy = (
            f". That code runs as it is. If `megatron-kernels verify --trust "
            f"{patch.name}` passes, give `run` that option too"
        )
        warn(f"{patch.name} is not applied: {error}{remedy * isinstance(error, guards.Edited)}")
        return
    for edit in edits:
        originals.edit(*edit)
    # Whoever wraps one of our own functions still calls it, so nothing of theirs is skipped.
    ours = {f"{getattr(edit.owner, '__name__', '')}.{edit.attribute}" for edit in edits}
    skipped = [code for code in skipped if not {code.replace(":", "."), code.split(":")[1]} & ours]
    originals.watch(patch.name, skipped)
    if edits or not needs_edits:
        record.applied.add(patch.name)


def loader_for(stand_ins: Sequence[StandIn], real_one_exists: bool) -> SupplyingLoader | None:
    """Returns a loader of the first of these stand-ins that is on offer."""

    def contents(stand_in: StandIn) -> Mapping[str, object]:
        record.applied.add(stand_in.name)
        return stand_in.contents()

    for each in stand_ins:
        if each.name not in record.off and (each.shadows or not real_one_exists) and each.offered():
            return SupplyingLoader(functools.partial(contents, each))
    return None


def replace(owner: object, attribute: str, value: object) -> Edit:
    """Returns an edit of an attribute, or raises AttributeError if it does not exist yet."""
    getattr(owner, attribute)
    return Edit(owner, attribute, value)


def wrap(owner: object, attribute: str, wrapper: Callable[..., Any]) -> Edit:
    """Returns an edit that calls `wrapper(original, ...)` in place of a function or method.

    Several patches may ask for the same wrapper, and it is then applied once.
    """
    original = getattr(owner, attribute)
    if getattr(original, "wrapper", None) is wrapper:
        return Edit(owner, attribute, original)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(wrapped)["wrapper"] = wrapper
    return Edit(owner, attribute, wrapped)


def variant(module: Any, **attributes: object) -> Any:
    """Returns a shallow copy with other attributes, to pass as `self` to the fork's own method."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def is_first_rank() -> bool:
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"


@functools.cache
def warn(message: str) -> None:
    """Warns once for each message, on the first rank only, and never in a DataLoader worker."""
    if is_first_rank() and not record.in_worker:
        warnings.warn(f"megatron-kernels: {message}", stacklevel=2)
