"""Trains the user's model with the kernels and without, and compares the two.

Both runs share one process, since a rank can start MPI only once, and Aurora's jobs need it. The
fused run goes first, so that it meets the process as `run` would.
"""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_kernels import megatron
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron.verify import comparison, training
from megatron_kernels.megatron.verify.arguments import Sandbox
from megatron_kernels.megatron.verify.comparison import Report

__all__ = ["Report", "verify"]

# As torch words it for CUDA and ROCm, for XPU, and for the host.
_OUT_OF_MEMORY = re.compile(r"out.?of.?(device.|host.)?(memory|resources)|can't allocate", re.I)
_SHRINK = (
    "For `verify` alone, lower --micro-batch-size (in the DeepSpeed config too) or, without "
    "--load, --num-layers; or add --checkpoint-activations. The kernels stay the same. Lower "
    "--seq-length last, since it chooses the softmax kernel"
)


def verify(start: Callable[[], object], script: Path, steps: int) -> Report:
    """`start` installs the patches and runs `script`. Every rank calls this and gets the report."""
    os.environ["WANDB_MODE"] = "disabled"
    with ExitStack() as cleanup:
        sandbox = Sandbox(cleanup)
        fused = training.train(start, steps, sandbox, fused=True)
        training.forget_fork(script)
        megatron.install(disable=["kernels", "sdpa"])
        try:
            unfused = training.train(start, steps, sandbox, fused=False)
        except (MemoryError, RuntimeError) as error:
            if not _OUT_OF_MEMORY.search(repr(error)) and not isinstance(error, MemoryError):
                raise
            raise MegatronKernelsError(
                "the unfused model does not fit in memory, though the fused one did, in "
                f"{fused.peak_gib:.1f} GiB; so nothing was compared. {_SHRINK}"
            ) from error
        reports: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(reports, comparison.compare(fused, unfused, dist.get_rank()))
    return comparison.merge(reports)
