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


def measure(case: Case, timer: Timer, peers: Sequence[str]) -> Iterator[Measurement]:
    inputs = case.workload.inputs(case.maker(timer.device))
    yield from _both_ways(case, inputs, timer, OURS, lambda: case.forward(inputs))
    for peer in peers:
        inputs = case.workload.inputs(case.maker(timer.device))  # some peers overwrite theirs
        try:
            forward = PEERS[peer](case, inputs)
            if forward is not None:
                _check_agrees(case, inputs, forward)
                yield from _both_ways(case, inputs, timer, peer, forward)
        except ImportError:
            continue
        except Exception as error:  # a peer may fail in any way, and the rest must still be timed
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            about = (case.workload.name, case.dtype_name, case.shape, peer)
            yield from (Measurement(*about, way, refused=reason) for way in ("forward", "backward"))


def _both_ways(
    case: Case, inputs: Inputs, timer: Timer, implementation: str, forward: Forward
) -> list[Measurement]:
    seconds = timer.seconds(forward), timer.backward(forward, list(trainable(inputs).values()))
    about = (case.workload.name, case.dtype_name, case.shape, implementation)
    return [
        Measurement(*about, way, s * 1e6, size / s / 1e9, 100 * size / s / timer.copy_bandwidth)
        for way, s, size in zip(
            ("forward", "backward"), seconds, least_bytes(case, inputs), strict=True
        )
    ]


def _check_agrees(case: Case, inputs: Inputs, forward: Forward) -> None:
    """Some kernels return at once from a width that they lack, which would look very fast."""
    if case.workload.drops:
        return
    ours, theirs = case.forward(inputs)[0].detach(), as_tuple(forward())[0].detach()
    if theirs.dim() == 0:
        ours = ours.mean()
    ours, theirs = (t.flatten()[-(2**20) :].float() for t in (ours, theirs))
    if not torch.dist(ours, theirs) <= 0.1 * ours.norm():
        raise ValueError("its result is not the same")
