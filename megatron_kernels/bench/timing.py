"""Times work on a device, leaving out the host's share of it."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.checks.cases import as_tuple

_CALLS = 10
_ROUNDS = 3
_BACKLOG_COPIES = 30

GPU_MIB = 256  # of a tensor that is timed: several times a GPU's cache


class Timer:
    def __init__(self, device: torch.device, mib: float) -> None:
        self.device = device
        self._source = torch.ones(max(1, int(2 * mib * 2**20) // 4), device=device)
        self._destination = torch.empty_like(self._source)
        # In bytes a second, read and written: the limit that every kernel is held to.
        self.copy_bandwidth = 2 * self._source.nbytes / self.seconds(self._copy)

    def seconds(self, work: Callable[[], object]) -> float:
        work()
        return statistics.median(self._round(work) for _ in range(_ROUNDS))

    def backward(self, forward: Callable[[], Any], inputs: Sequence[Tensor]) -> float:
        outputs = as_tuple(forward())
        # A mean loss is where backward starts, with a gradient of 1.
        grads = [torch.randn_like(y) if y.dim() else torch.ones_like(y) for y in outputs]
        return self.seconds(lambda: torch.autograd.grad(outputs, inputs, grads, retain_graph=True))

    def _copy(self) -> None:
        self._destination.copy_(self._source)

    def _round(self, work: Callable[[], object]) -> float:
        if self.device.type == "cpu":
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        module = getattr(torch, self.device.type)
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        # With a backlog in the stream, the host queues every call before the first one starts.
        for _ in range(_BACKLOG_COPIES):
            self._copy()
        start.record()
        for _ in range(_CALLS):
            work()
        end.record()
        module.synchronize(self.device)
        return start.elapsed_time(end) / 1000 / _CALLS


def host_microseconds(
    device: torch.device, dtype: torch.dtype, rounds: int = 10, **others: Callable[..., Tensor]
) -> dict[str, float]:
    """Returns the host time of a tiny LayerNorm forward with grad, by implementation.

    It is so small that the device is never waited for.

    `others` are timed beside ours and torch's, with the same arguments.
    """
    x, weight, bias = (
        torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
        for shape in ((1, 128), (128,), (128,))
    )

    def best_of_rounds(layer_norm: Callable[..., Tensor]) -> float:
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            for _ in range(200):
                y = layer_norm(x, (128,), weight, bias)
            times.append((time.perf_counter() - began) / 200 * 1e6)
            y.cpu()
        return min(times)

    return {
        "mk.layer_norm": best_of_rounds(mk.layer_norm),
        "F.layer_norm": best_of_rounds(F.layer_norm),
        **{name: best_of_rounds(other) for name, other in others.items()},
    }
