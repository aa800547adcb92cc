"""Before the first step, every rank checks the kernels that its job will use."""

import socket
from collections.abc import Iterator

import torch
import torch.distributed as dist

from megatron_kernels import backends
from megatron_kernels.checks.calls import disagreement
from megatron_kernels.errors import LaunchError, MegatronKernelsError
from megatron_kernels.megatron import choices, prebuild
from megatron_kernels.megatron.attention import flash
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.stand_ins import extensions

NAME = "startup-check"
_SHOWN = 8  # faults; a wrong compiler gives the same one on every rank


def check(job: Job) -> None:
    """Raises on all ranks if a kernel is wrong on any. Every rank must call it."""
    backend = backends.backend_for(job.device)
    own = dict(_faults(job)) if backend.compiled else {}
    kernel = choices.attention_kernel(job)
    counts = torch.tensor([len(own), kernel is not None], device=job.device)
    dist.all_reduce(counts)
    found, fused_ranks = counts.tolist()
    # Where no rank has a sound fused attention, the summary says so and our softmax runs.
    if not found and fused_ranks in (0, dist.get_world_size()):
        return
    if fused_ranks and kernel is None:
        own["sdpa"] = str(choices.why_not(job, "flash-sdpa" if flash.stands_in(job) else "sdpa"))
    place = f"{backend.device_name(job.device)} ({job.device}, backend {backend.name})"
    place = f"rank {dist.get_rank()} on {socket.gethostname()}, {place}"
    ranks: list[list[tuple[str, str]]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(ranks, [(name, f"{place}: {text}") for name, text in own.items()])
    faults = [fault for rank in ranks for fault in rank]
    lines = "".join(f"  {text}\n" for _, text in faults[:_SHOWN])
    names = extensions.names_to_disable(list(dict(faults)))
    raise MegatronKernelsError(
        f"a kernel disagrees with its formula, so no step was taken. Found {len(faults)}:\n{lines}"
        f"To train without it, give `run` the option `--disable {names}`. Please also run "
        "`megatron-kernels report` on that device, and attach its folder to a bug report."
    )


def _faults(job: Job) -> Iterator[tuple[str, str]]:
    for training in (True, False):
        with torch.set_grad_enabled(training):
            for name, call in prebuild.calls(prebuild.Phase(job, training)):
                try:
                    fault = disagreement(call, job.device)
                except LaunchError as error:  # the other ranks would otherwise wait for this one
                    fault = str(error)
                if fault:
                    yield name, fault
