"""The state of one installation: what was asked for, what was applied, and what was called."""

import dataclasses
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Set
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_kernels import backends
from megatron_kernels.checks.calls import FirstCalls
from megatron_kernels.distributed import devices
from megatron_kernels.megatron.patching.originals import Originals

STARTUP_CHECK = "startup-check"  # as a name to disable
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user asked for. The sets hold names of patches."""

    attention: str | None = None
    disabled: frozenset[str] = frozenset()
    enabled: frozenset[str] = frozenset()
    trusted: frozenset[str] = frozenset()

    @property
    def asked_for(self) -> frozenset[str]:
        return self.enabled | ({"sdpa"} if self.attention == "sdpa" else set())


class Session:
    """One installation. Each forward reports here whether it fused, and the summary prints that.

    `off` names the patches that are left out, whether by an option or by default.
    """

    def __init__(
        self,
        options: Options,
        off: Set[str] = frozenset(),
        restart: Callable[..., Any] | None = None,
    ) -> None:
        self.options, self.off = options, off
        self.restart = restart  # installs a session from its options; for a spawned process
        self.worker_arguments: dict[str, Any] | None = None  # the parent's, in a DataLoader worker
        self.cleanup = ExitStack()
        self.conventions: dict[str, Any] = {}  # which function the weights compute

        # What came of the patches.
        self.applied: set[str] = set()
        self.tried: list[Any] = []  # each Patch and StandIn whose turn has come, applied or not
        self.refused: dict[str, str] = {}  # why a patch could not be applied
        self.unknown: dict[str, str] = {}  # why a fusion will decline, if it is ever called
        self.originals = Originals()

        # What the model did. A dictionary without values is a set that keeps its order.
        self.fused: set[str] = set()
        self.declined: dict[tuple[str, str], None] = {}  # a fusion and a reason
        self.left_alone: weakref.WeakKeyDictionary[Any, dict[str, str]]
        self.left_alone = weakref.WeakKeyDictionary()  # for a module, each fusion's reason
        self.notes: dict[tuple[str, str], None] = {}  # a label and a text
        self.verdicts: dict[Any, Any] = {}  # the result of fused attention's trial, by kind of call
        self.broken_promises: torch.Tensor | None = None  # a counter; core/promises.py explains it
        self._first_calls = FirstCalls()

        # What the user has been told.
        self.told: set[Any] = set()
        self.has_news = False
        self.steps = 0

    @functools.cached_property
    def memory(self) -> int:
        """The device's memory in bytes. From the first step on, the least of all the ranks'."""
        return devices.memory_bytes(backends.default_device())

    def __deepcopy__(self, _: Any) -> "Session":
        return self  # a copy of a model belongs to the same installation

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.options, self.off)

    def close(self) -> None:
        """Undoes every patch. One of our forwards that is still called then runs the fork's."""
        self.cleanup.close()
        self.applied.clear()

    def holds(self, name: str) -> bool:
        """Says whether a patch was applied, and no script has since replaced code that it skips."""
        if name not in self.applied or name in self.refused:
            return False
        if name in self.unknown:
            return self.decline(name, self.unknown[name])
        code = self.originals.replaced(name)
        return code is None or self.decline(name, f"the script has replaced {code}")

    def run(self, name: str, op: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Calls one of our ops for a fusion. A new kind of call first gets the start-up check."""
        if not torch.compiler.is_compiling():
            self.use(name)
            self.check(name, op, *args, **kwargs)
        return op(*args, **kwargs)

    def check(self, name: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if STARTUP_CHECK not in self.off:
            self._first_calls.check(name, op, args, kwargs)

    def use(self, name: str) -> None:
        """Notes that a fusion did its work."""
        if name not in self.fused:
            self.fused.add(name)
            self.has_news = True

    def decline(self, name: str, why: str, module: torch.nn.Module | None = None) -> bool:
        """Notes why a fusion leaves this call or this module to the fork, and returns False."""
        if module is not None:
            reasons = self.left_alone.setdefault(module, {})
            self.has_news |= reasons.get(name) != why
            reasons[name] = why
        elif (name, why) not in self.declined:
            self.declined[name, why], self.has_news = None, True
            if name in self.options.asked_for:  # the step may run out of memory without it
                self.warn(f"{name} is not used: {why}")
        return False

    def note(self, text: str, label: str = "note") -> None:
        """Adds a line to the summary."""
        self.has_news |= (label, text) not in self.notes
        self.notes[label, text] = None

    def warn(self, message: str) -> None:
        """Warns once for each message, on the first rank only, and never in a DataLoader worker."""
        if message not in self.told and is_first_rank() and self.worker_arguments is None:
            self.told.add(message)
            warnings.warn(f"megatron-kernels: {message}", stacklevel=2)


def gather(own: T) -> list[T]:
    """Returns every rank's value, on every rank. Every rank must call this."""
    every: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(every, own)
    return every


def is_first_rank() -> bool:
    return dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"
