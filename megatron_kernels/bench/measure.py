"""Times one case, for our kernels and for each peer that has it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from megatron_kernels.bench.peers import PEERS, Forward
from megatron_kernels.bench.sizes import least_bytes
from megatron_kernels.bench.timing import Timer
from megatron_kernels.checks.cases import Case, as_tuple, trainable
from megatron_kernels.checks.workloads import Inputs

OURS = "megatron_kernels"
DIRECTIONS = ("forward", "backward")


class Measurement(NamedTuple):
    op: str
    dtype: str
    shape: tuple[int, ...]
    implementation: str
    direction: str
    microseconds: float | None = None
    gb_per_second: float | None = None
    percent_of_limit: float | None = None
    refused: str = ""  # why a peer has no figures
    joint: bool = False  # its forward does backward's work, so the rates are of both together


def measure(case: Case, timer: Timer, peers: Sequence[str]) -> Iterator[Measurement]:
    yield from measure_ours(case, timer)
    for peer in peers:
        try:
            yield from measure_peer(case, timer, peer)
        except ModuleNotFoundError:
            continue
        except Exception as error:  # a peer may fail in any way, and the rest must still be timed
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            about = (case.workload.name, case.dtype_name, case.shape, peer)
            yield from (Measurement(*about, way, refused=reason) for way in DIRECTIONS)


def measure_ours(case: Case, timer: Timer) -> list[Measurement]:
    inputs = case.workload.inputs(case.maker(timer.device))
    sizes = least_bytes(case, inputs)
    joint = sizes[1] == 0  # forward does backward's work
    return _both_ways(case, inputs, timer, OURS, lambda: case.forward(inputs), sizes, joint)


def measure_peer(case: Case, timer: Timer, peer: str) -> list[Measurement]:
    """Times a peer's forward and backward. Returns an empty list if it lacks the workload."""
    inputs = case.workload.inputs(case.maker(timer.device))
    sizes, our_names = least_bytes(case, inputs), list(inputs)
    forward = PEERS[peer](case, inputs)
    if forward is None:
        return []
    joint = False
    if not case.workload.drops:
        ours = case.forward({name: inputs[name] for name in our_names})[0].detach()
        theirs = as_tuple(forward())[0].detach()
        joint = theirs.dim() == 0  # a peer returns a mean loss so as to know its gradient early
        _check_agrees(ours.mean() if joint else ours, theirs)
        del ours, theirs
    return _both_ways(case, inputs, timer, peer, forward, sizes, joint)


def _both_ways(
    case: Case,
    inputs: Inputs,
    timer: Timer,
    implementation: str,
    forward: Forward,
    sizes: Sequence[float],
    joint: bool = False,
) -> list[Measurement]:
    seconds = timer.seconds(forward), timer.backward(forward, list(trainable(inputs).values()))
    rates = [size / taken for size, taken in zip(sizes, seconds, strict=True)]
    if joint:
        rates = [sum(sizes) / sum(seconds)] * 2
    about = (case.workload.name, case.dtype_name, case.shape, implementation)
    limit = timer.copy_bandwidth
    return [
        Measurement(*about, way, taken * 1e6, rate / 1e9, 100 * rate / limit, joint=joint)
        for way, taken, rate in zip(DIRECTIONS, seconds, rates, strict=True)
    ]


def _check_agrees(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    """Raises ValueError if a peer's result is far from ours.

    Some kernels return at once from a width that they lack, which would look very fast.
    """
    ours, theirs = (t.flatten()[-(2**20) :].float() for t in (ours, theirs))
    if not torch.dist(ours, theirs) <= 0.1 * ours.norm():
        raise ValueError("its result is not the same")
