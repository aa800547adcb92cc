"""What a patch is, and how one is applied whole or not at all."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from megatron_kernels.megatron.patching import forks, guards
from megatron_kernels.megatron.patching.importing import SupplyingLoader
from megatron_kernels.megatron.patching.job import Job
from megatron_kernels.megatron.patching.session import Session

Function = Callable[..., Any]  # such as `theirs`, the function that a wrapper stands in for


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    """A change to one module, made right after its import. Several may share a name.

    `plan` leaves the fork's code alone. It adds its edits to the Plan, or raises Mismatch.
    """

    name: str
    module: str
    plan: Callable[["Plan", ModuleType], None]
    is_fusion = False

    @classmethod
    def wrapping(cls, name: str, module: str, function: str, wrapper: Function) -> "Patch":
        """Returns a patch that only wraps a function or a "Class.method", and checks nothing."""
        return cls(name, module, lambda plan, home: plan.wrap(*_locate(home, function), wrapper))

    @classmethod
    def forwarding(cls, name: str, module: str, function: str, forward: Function) -> "Patch":
        """Like `wrapping`, but the session is the first argument of `forward`."""
        return cls(name, module, lambda plan, home: plan.forward(*_locate(home, function), forward))


@dataclasses.dataclass(frozen=True, eq=False)
class Fusion(Patch):
    """A patch that computes what the fork does, in less time. `--disable kernels` leaves it out."""

    is_fusion = True
    # Returns the flag that keeps the model from calling this fusion's forward, if there is one.
    # The summary asks it only about a fusion that the first step did not call.
    ruled_out_by: Callable[[Job], str | None] = lambda job: None
    is_vendors: bool = False  # it runs the vendor's kernel, which `--disable kernels` leaves on
    insists: bool = False  # a job that asked for it stops if the first step did not use it


@dataclasses.dataclass(frozen=True, eq=False)
class StandIn:
    """A module that we supply on import if `offered()` is true and no real one exists.

    With `shadows`, it takes the place of a real one too.
    """

    name: str
    module: str
    contents: Callable[[Session], Mapping[str, object]]
    offered: Callable[[], bool] = forks.fork_on_path
    shadows: bool = False
    is_fusion: bool = False  # the summary then lists it only if it is called


class Plan:
    """The edits of one patch, none of which is made yet, and the code that they skip."""

    def __init__(self, session: Session, name: str) -> None:
        self.session, self.name = session, name
        self.edits: list[tuple[object, str, object]] = []
        self.skipped: list[str] = []

    def expect_known(self, module: ModuleType | str, *names: str) -> None:
        """Checks that each of `names`, such as "RMSNorm.forward", is code that we have read."""
        module = module if isinstance(module, str) else module.__name__
        trusted = self.name in self.session.options.trusted
        if found := guards.mismatch(module, *names, trusted=trusted):
            raise found
        self.watch(module, *names)

    def expect_known_if_called(self, module: ModuleType | str, *names: str) -> None:
        """Like `expect_known`, but a mismatch is reported only if the model runs that code."""
        try:
            self.expect_known(module, *names)
        except guards.Mismatch as error:
            self.session.unknown.setdefault(self.name, str(error))

    def watch(self, module: str, *names: str) -> None:
        """Makes the fork's own code run instead, whenever a script has replaced one of `names`."""
        # Constructors are not watched: they have run before any forward, and ZeRO-3 wraps them all.
        self.skipped += [f"{module}:{name}" for name in names if "__init__" not in name]

    def set(self, owner: object, attribute: str, value: object) -> None:
        self.edits.append((owner, attribute, value))

    def replace(self, owner: object, attribute: str, value: object) -> None:
        """Like `set`, but raises AttributeError if the attribute does not exist yet."""
        getattr(owner, attribute)
        self.set(owner, attribute, value)

    def wrap(self, owner: object, attribute: str, wrapper: Function) -> None:
        """Calls `wrapper(original, ...)` in place of a function or method."""
        self.set(owner, attribute, _wrapped(getattr(owner, attribute), wrapper))

    def forward(self, owner: object, attribute: str, forward: Function) -> None:
        """Calls `forward(session, original, ...)` in place of a function or method.

        Several patches may ask for the same forward, and it is then put in once.
        """
        function, mark = getattr(owner, attribute), (self.session, forward)
        if mark not in (marks := getattr(function, "forwards", ())):
            function = _wrapped(function, functools.partial(forward, self.session))
            vars(function)["forwards"] = (*marks, mark)
        self.set(owner, attribute, function)

    def substitute(self, owner: object, attribute: str, ours: Function) -> None:
        """Calls `ours(session, ...)` in place of a function, if `session.holds` this patch."""
        session, name = self.session, self.name

        def choose(theirs: Function, *args: Any, **kwargs: Any) -> Any:
            if session.holds(name):
                return ours(session, *args, **kwargs)
            return theirs(*args, **kwargs)

        self.wrap(owner, attribute, choose)


def apply(session: Session, patch: Patch, module: ModuleType, needs_edits: bool = True) -> None:
    """Makes all of a patch's edits, or makes none and warns.

    A patch that finds nothing to edit counts as applied only if `needs_edits` is false.
    """
    is_alias = "__getattr__" in vars(module) and module.__name__.startswith("megatron.core.")
    if patch.name in session.off or is_alias:  # the module that it forwards to has its own patch
        return
    plan = Plan(session, patch.name)
    session.tried.append(patch)
    try:
        patch.plan(plan, module)
    except (guards.Mismatch, AttributeError) as error:
        session.refused[patch.name] = str(error)
        remedy = (
            f". That code runs as it is. If `megatron-kernels verify --trust "
            f"{patch.name}` passes, give `run` that option too"
        ) * isinstance(error, guards.Edited)
        return session.warn(f"{patch.name} is not applied: {error}{remedy}")
    for edit in plan.edits:
        session.cleanup.callback(session.originals.edit(*edit))
    # Our own edits are not watched: a script that wraps one still has its wrapper called.
    ours = {f"{getattr(owner, '__name__', '')}.{name}" for owner, name, _ in plan.edits}
    skipped = [c for c in plan.skipped if not {c.replace(":", "."), c.split(":")[1]} & ours]
    session.originals.watch(patch.name, skipped)
    if plan.edits or not needs_edits:
        session.applied.add(patch.name)


def loader_for(
    session: Session, patches: Sequence[Patch | StandIn], like: StandIn, real_one_exists: bool
) -> SupplyingLoader | None:
    """Returns a loader of the first stand-in on offer for the module that `like` is for."""

    def contents(stand_in: StandIn) -> Mapping[str, object]:
        session.tried.append(stand_in)
        session.applied.add(stand_in.name)
        return stand_in.contents(session)

    for each in (p for p in patches if isinstance(p, StandIn) and p.module == like.module):
        may_stand_in = each.name not in session.off and (each.shadows or not real_one_exists)
        if may_stand_in and each.offered():
            return SupplyingLoader(functools.partial(contents, each))
    return None


def wrap(owner: object, attribute: str, wrapper: Function) -> None:
    """From now on, calls `wrapper(original, ...)` in place of a function. This is no patch."""
    setattr(owner, attribute, _wrapped(getattr(owner, attribute), wrapper))


def _locate(module: ModuleType, path: str) -> tuple[object, str]:
    cls, _, name = path.rpartition(".")
    return getattr(module, cls) if cls else module, name


def _wrapped(original: Function, wrapper: Function) -> Function:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped


def variant(module: Any, **attributes: object) -> Any:
    """Returns a shallow copy with other attributes, to pass as `self` to the fork's own method."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy
