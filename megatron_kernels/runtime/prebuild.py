"""Finds the kernels that some code needs by running it dry, and compiles them all at once."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from megatron_kernels import jit
from megatron_kernels.backends import Backend, KernelSpec, Target
from megatron_kernels.backends.schedules import Schedule


class Request(NamedTuple):
    """A kernel that a call would launch."""

    backend: Backend
    target: Target
    spec: KernelSpec
    problem: str  # what it computes, and for which widths: the key of a tuning file
    schedules: tuple[Schedule, ...]  # those that could run it, the default first


@dataclass
class Recording:
    backend: Backend | None = None  # with `target`: stands in for the tensors' own
    target: Target | None = None
    requests: dict[Request, None] = field(default_factory=dict)  # an ordered set

    def specs(self, backend: Backend, target: Target) -> list[KernelSpec]:
        """Returns the recorded specs for this backend and target, without repeats."""
        ours = (r for r in self.requests if (r.backend, r.target) == (backend, target))
        return list(dict.fromkeys(request.spec for request in ours))

    def build(self, progress: jit.Progress | None = None) -> None:
        for backend, target in dict.fromkeys((r.backend, r.target) for r in self.requests):
            backend.build(self.specs(backend, target), target, progress)


class _State(threading.local):
    recording: Recording | None = None


state = _State()


@contextlib.contextmanager
def recording(backend: Backend | None = None, target: Target | None = None) -> Iterator[Recording]:
    """Records the kernels that ops would launch inside the block.

    Ops then compute nothing, draw no random numbers and run no collectives.
    """
    previous, state.recording = state.recording, Recording(backend, target)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # backward must see this thread
            yield state.recording
    finally:
        state.recording = previous


@contextlib.contextmanager
def prebuilding(progress: jit.Progress | None = None) -> Iterator[None]:
    """Runs ops dry, forward and backward, and on exit compiles their kernels in parallel."""
    with recording() as recorded:
        yield
    recorded.build(progress)
