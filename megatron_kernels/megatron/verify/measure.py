"""The time, memory, loss and gradient norm of the fork's training steps."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from megatron_kernels import backends
from megatron_kernels.distributed import devices
from megatron_kernels.megatron.patching import forks


class Meter:
    """Measures the time and peak memory of the steps given to `time`, after the first `warm_up`."""

    def __init__(self, warm_up: int) -> None:
        self.device = backends.default_device()
        self.times_ms: list[float] = []
        self._warm_up = warm_up
        self._gpu = None if self.device.type == "cpu" else getattr(torch, self.device.type)

    def time(self, step: Callable[[], Any]) -> Any:
        synchronize = (self._gpu or torch.cpu).synchronize
        synchronize()
        if self._gpu and len(self.times_ms) == self._warm_up:
            self._gpu.reset_peak_memory_stats()
        start = time.perf_counter()
        outcome = step()
        synchronize()
        self.times_ms.append(1e3 * (time.perf_counter() - start))
        return outcome

    @property
    def step_ms(self) -> float:
        return statistics.median(self.times_ms[self._warm_up :] or self.times_ms)

    @property
    def peak_gib(self) -> float:
        """The peak memory of torch's tensors on a GPU or, on a CPU, of the whole process."""
        if self._gpu:
            return self._gpu.max_memory_allocated() / 2**30
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    @property
    def memory_gib(self) -> float:
        return devices.memory_bytes(self.device) / 2**30

    @property
    def device_name(self) -> str:
        return self._gpu.get_device_name(self.device) if self._gpu else "CPU"


def loss_of(outcome: Any) -> float | None:
    """Returns the loss in the result of train_step, or None.

    In a pipeline, only the last stage is sure to have it.
    """
    losses = list(outcome[0].values())
    return float(losses[0].detach()) if losses else None


def gradient_norm_of(outcome: Any, model: Any) -> float | None:
    """Returns the gradient norm that the optimizer found in a step, or None.

    Outside a pipeline, train_step does not return it, so DeepSpeed's engine is asked.
    """
    norm = outcome[2 if forks.fork_on_path() else 5]
    if norm is None and hasattr(model, "get_global_grad_norm"):
        norm = model.get_global_grad_norm()
    return None if norm is None else float(norm)
