"""The steps of a report, the most valuable first."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from megatron_kernels.bench import peers, sizes, timing
from megatron_kernels.bench.measure import OURS
from megatron_kernels.checks import cases
from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes, Workload

SELF_TEST = "self-test"
STREAMS = "streams and graphs"
TRAINING = "training sizes"
HOST = "host time"
OTHER_SIZES = "other sizes"
SECTIONS = (SELF_TEST, STREAMS, TRAINING, HOST, OTHER_SIZES)

# What a step does with its case, if it is not to time an implementation.
ACCURACY, SIDE_STREAM, GRAPH_REPLAY, HOST_TIME = "accuracy", "side stream", "graph", "host time"

_CPU_MIB = 1 / 32
# The sequence lengths and hidden sizes of common runs. Any other op takes its middle width.
_TRAINING_WIDTHS = {"softmax": (2048, 8192), "layer_norm": (1024, 4096), "rms_norm": (4096,)}
_RARE = ("plain_softmax", "causal_masked_softmax")  # workloads that training seldom uses


class Step(NamedTuple):
    section: str
    kind: str
    case: Case

    @property
    def name(self) -> str:
        return f"{self.case}: {self.kind}"


def kind_of(name: str) -> str:
    return name.rpartition(": ")[2]


def tensor_mib(device: torch.device) -> float:
    return _CPU_MIB if device.type == "cpu" else timing.GPU_MIB


def steps(workloads: Sequence[Workload], device: torch.device) -> list[Step]:
    quick = cases.self_test(workloads, quick=True)
    thorough = [case for case in cases.self_test(workloads, quick=False) if case not in quick]
    queues = {"cuda": (SIDE_STREAM, GRAPH_REPLAY), "xpu": (SIDE_STREAM,)}.get(device.type, ())
    tiny_norm = Case(WORKLOADS["layer_norm"], (1, 1, 1, 128), Dtypes.all(torch.bfloat16))
    timed = [
        sizes.case_of_size(workload, cols, torch.bfloat16, tensor_mib(device))
        for workload in workloads
        for cols in sizes.default_widths(workload)
    ]
    return [
        *(Step(SELF_TEST, ACCURACY, case) for case in quick + thorough),
        *(Step(STREAMS, kind, case) for kind in queues for case in quick),
        *_timings(TRAINING, [case for case in timed if _is_in_training(case)], device),
        Step(HOST, HOST_TIME, tiny_norm),
        *_timings(OTHER_SIZES, [case for case in timed if not _is_in_training(case)], device),
    ]


def left_out(device: torch.device) -> list[str]:
    """Returns a note for each check or peer that cannot run on this machine, with the reason."""
    if device.type == "cpu":
        return [f"{STREAMS}, and every peer but eager torch: they need a GPU"]
    found = {peer for workload in WORKLOADS.values() for peer in peers.at_hand(workload)}
    notes = [f"{peer}: it is not installed" for peer in peers.PEERS if peer not in found]
    return notes + ["graph replay: it is checked only on CUDA and HIP"] * (device.type != "cuda")


def _is_in_training(case: Case) -> bool:
    widths = sizes.default_widths(case.workload)
    wanted = _TRAINING_WIDTHS.get(case.workload.op, [widths[len(widths) // 2]])
    is_common = case.workload.name not in _RARE and not case.workload.like
    return is_common and case.shape[-1] in wanted


def _timings(section: str, timed: Sequence[Case], device: torch.device) -> Iterator[Step]:
    """Yields the timing steps: ours, then each peer's. torch.compile is slowest, so it is last."""
    yield from (Step(section, OURS, case) for case in timed)
    if device.type == "cpu":
        yield from (Step(section, "eager", case) for case in timed)
        return
    for peer in sorted(peers.PEERS, key=lambda name: name == "compile"):
        yield from (Step(section, peer, c) for c in timed if peer in peers.at_hand(c.workload))
