"""Checks that a case keeps to torch's current stream, and can be captured in a graph.

Each check returns what is wrong, or "". The kernels use no atomics, so results must be equal to the
last bit. The vendor's matrix products, which linear cross entropy calls, may use them.
"""

import torch
from torch import Tensor

from megatron_kernels.checks.accuracy import rounding_floor, row_error, seeded
from megatron_kernels.checks.cases import Case, trainable

# Some milliseconds of work on a GPU: longer than the host takes to queue both passes.
_BUSY_ELEMENTS = 2**26
_BUSY_PASSES = 100


class _BothPasses:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._case = case
        self._inputs = case.workload.inputs(case.maker(device))
        self._leaves = list(trainable(self._inputs).values())
        self.x = self._leaves[0].detach()  # to change in place

    def __call__(self) -> list[Tensor]:
        outputs = self._case.forward(self._inputs)
        gradients = torch.autograd.grad(outputs, self._leaves, outputs)
        return [tensor.detach() for tensor in (*outputs, *gradients)]


def side_stream(case: Case, device: torch.device) -> str:
    module, run = getattr(torch, device.type), _BothPasses(case, device)
    with seeded(device, 0):
        expected = run()
    values = run.x.clone()
    run.x.zero_()
    module.synchronize()
    with module.stream(module.Stream()):
        busy = torch.ones(_BUSY_ELEMENTS, device=device)
        run()  # fills this stream's memory pool, since a new allocation could wait for the device
        module.synchronize()
        for _ in range(_BUSY_PASSES):  # a kernel on another stream would run before x is ready
            busy.mul_(1)
        run.x.copy_(values)
        with seeded(device, 0):
            actual = run()
    module.synchronize()
    return "" if _equal(case, actual, expected) else "on a side stream it gives another result"


def graph_replay(case: Case, device: torch.device) -> str:
    """Captures the case in a CUDA or HIP graph, and returns what its replays get wrong, or ""."""
    run, stream = _BothPasses(case, device), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()  # loads the libraries, which a capture would forbid
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()

    run.x.neg_()
    with seeded(device, 0):
        expected = run()
    with seeded(device, 0):
        graph.replay()
        if not _equal(case, replayed, expected):
            return "a replayed graph gives another result on new values"
        graph.replay()
    if not case.workload.drops:
        return "" if _equal(case, replayed, expected) else "a second replay gives another result"
    return "each replay drops the same elements" if _equal(case, replayed, expected) else ""


def _equal(case: Case, actual: list[Tensor], expected: list[Tensor]) -> bool:
    if case.workload.op != "linear_cross_entropy":
        return all(map(torch.equal, actual, expected))
    pairs = zip(actual, expected, strict=True)
    return all(row_error(a, b.cpu()) <= 4 * rounding_floor(case.dtypes.x) for a, b in pairs)
