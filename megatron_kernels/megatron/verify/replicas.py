"""Checks that the parameters which several ranks hold stay equal.

A sum over ranks that the fork skips is skipped in every run, so no comparison of runs shows it.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.megatron.patching import Job, forks

_SAMPLE, _SUMS = 2**16, 7  # a digest is this many elements, added up into this many sums
# Two copies may be this far apart, relative to how far they have moved. Each rank may compute the
# gradient itself, with kernels that do not repeat to the bit.
_APART = 1 / 16
_NAMED = 12


def digests(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: _digest(each) for name, each in parameters.items() if _is_whole(each)}


def _is_whole(parameter: Tensor) -> bool:
    """Says whether this is a trained parameter, and no shard of ZeRO-3's or the like."""
    is_shard = hasattr(parameter, "ds_id") or hasattr(parameter, "to_local")
    return parameter.requires_grad and not (is_shard or vars(parameter).get("is_gtp_weight_remat"))


def _digest(parameter: Tensor) -> Tensor:
    sample = parameter.detach().flatten()[:: parameter.numel() // _SAMPLE | 1].cpu().double()
    return F.pad(sample, (0, -len(sample) % _SUMS)).view(-1, _SUMS).sum(0)


def drifted(
    job: Job, mpu: Any, parameters: Mapping[str, Tensor], start: Mapping[str, Tensor]
) -> list[str]:
    """Returns, on the first rank, the parameters whose copies differ. Every rank must call this.

    `start` has their digests from before the first step.
    """
    if dist.get_world_size() == 1:
        return []
    chunk: Any
    for chunk in job.chunks if job.option("overlap_param_gather") else ():
        chunk.start_param_sync(force_sync=True)  # as the next forward pass would
    own = []
    for name, now in digests(parameters).items():
        if name in start:
            moved = now.dist(start[name]).item()
            own.append((name, _identity(job, mpu, name, parameters[name]), now.tolist(), moved))
    ranks: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(own, ranks)
    return list(dict.fromkeys(_differing(ranks or ())))


def _differing(ranks: Any) -> Iterator[str]:
    first: dict[Any, tuple[str, list[float]]] = {}
    for name, identity, digest, moved in (entry for rank in ranks for entry in rank):
        other, theirs = first.setdefault(identity, (name, digest))
        if math.dist(digest, theirs) > _APART * moved:
            yield from (other, name)


def _identity(job: Job, mpu: Any, name: str, parameter: Tensor) -> tuple[Any, ...]:
    """Returns a key that two ranks' parameters share if they are copies of one."""
    marks, stage = vars(parameter), mpu.get_pipeline_model_parallel_rank()
    is_split = (
        marks.get("tensor_model_parallel")
        or name.endswith("softmax_offset")
        or not job.option("perform_initialization", True)  # without which a fork marks nothing
    )
    part = mpu.get_tensor_model_parallel_rank() if is_split else None
    if "group_name" in marks:  # an expert of DeepSpeed's
        rank_in = sys.modules["deepspeed.utils.groups"]._get_expert_parallel_rank
        part = rank_in(marks["group_name"]), mpu.get_tensor_model_parallel_rank()
    elif not marks.get("allreduce", True):  # one of megatron-core's
        part = mpu.get_expert_model_parallel_rank(), mpu.get_expert_tensor_parallel_rank()
    if job.option("pipeline_model_parallel_size", 1) > 1:
        is_forks_embedding = forks.fork_on_path() and name.endswith("word_embeddings.weight")
        if marks.get("shared_embedding") or is_forks_embedding:
            return "tied embedding", part
        if name.startswith("tied_modules."):  # of DeepSpeed's pipeline
            return name, part
    return name, part, stage


def failures(names: list[str]) -> list[str]:
    listed = ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
    return [f"parameters that the ranks hold in common have drifted apart: {listed}"] * bool(names)
