"""Repairs of --sequence-parallel, which splits the sequence over the tensor-parallel ranks."""

import contextlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.fused import norms
from megatron_kernels.megatron.legacy.layer import TRANSFORMER, current_job
from megatron_kernels.megatron.patching import Function, Job, Patch, Plan, is_a

NAME = "sequence-parallel"


def _is_on() -> bool:
    return bool(current_job().option("sequence_parallel"))


def _group() -> Any:
    return sys.modules["megatron.training"].mpu.get_tensor_model_parallel_group()


def _summed(group: Any, gradient: Tensor) -> Tensor:
    total = gradient.to(torch.float32, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(gradient.dtype)


def _get_model(theirs: Function, *args: Any, **kwargs: Any) -> Any:
    """Sums the gradients of the parameters that each rank applies to its own tokens only."""
    job = Job(current_job().args, theirs(*args, **kwargs))
    if not _is_on():
        return job.chunks
    if any(is_a(module, "MoE", "SwitchMLP") for module in job.modules):
        raise SettingError(
            "with --sequence-parallel, the ranks' copies of the experts' router would each learn "
            "from other tokens, and drift apart. Drop that flag"
        )
    for module in job.modules:
        for parameter in module.parameters(recurse=False):
            if is_a(module, *norms.CLASSES):  # off CUDA, the fork leaves LayerNorm's unmarked
                parameter.sequence_parallel = True
            # Without DeepSpeed, the fork's optimizer sums those that are marked.
            is_shared = getattr(parameter, "sequence_parallel", False) and parameter.requires_grad
            if is_shared and job.args.deepspeed:
                parameter.register_hook(partial(_summed, _group()))
        if table := getattr(module, "local_embeddings", None):
            table.weight.tensor_model_parallel = True  # so that the gradient's norm counts it
    return job.chunks


def _set_up(theirs: Function, *args: Any, **kwargs: Any) -> Any:
    """Has each rank send its whole activation to the next stage, since the ranks' now differ."""
    result = theirs(*args, **kwargs)
    engine = result[0][0]
    if _is_on() and hasattr(engine, "is_pipe_partitioned"):
        engine.is_pipe_partitioned = engine.is_grad_partitioned = False
    return result


def _whole(part: Tensor) -> Tensor:
    parts = [part.new_empty(part.shape) for _ in range(dist.get_world_size(_group()))]
    dist.all_gather(parts, part.contiguous(), group=_group())
    return torch.cat(parts, 1)


def _split_once(theirs: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Undoes the script's split of the tokens, since the embedding makes one of its own."""
    labels = kwargs.get("labels")
    if _is_on() and labels is not None and args and args[0].shape[1] < labels.shape[1]:
        args = (*map(_whole, args[:2]), *args[2:])
    return theirs(self, *args, **kwargs)


def _positions(layers: ModuleType, _: Any, self: Any, position_ids: Tensor) -> Tensor:
    """Looks positions up in a table that is split over the ranks, as the token embedding does."""
    rows = position_ids - self.offset
    is_own = (rows >= 0) & (rows < self.local_embeddings.num_embeddings)
    own = self.local_embeddings(rows * is_own) * is_own.unsqueeze(-1)
    return layers.reduce_from_tensor_model_parallel_region(own)


def _with_own_masks(theirs: Function, *args: Any, **kwargs: Any) -> Any:
    """Gives each rank's tokens their own dropout masks in GPTModelPipe, as GPTModel does."""
    tracker = sys.modules[TRANSFORMER].tensor_parallel.get_cuda_rng_tracker
    with tracker().fork() if _is_on() else contextlib.nullcontext():
        return theirs(*args, **kwargs)


def _plan_training(plan: Plan, training: ModuleType) -> None:
    plan.wrap(training, "get_model", _get_model)
    plan.wrap(training, "setup_model_and_optimizer", _set_up)


def _plan_model(plan: Plan, gpt: ModuleType) -> None:
    plan.wrap(gpt.GPTModel, "forward", _split_once)
    plan.wrap(gpt.ParallelTransformerLayerPipe, "forward", _with_own_masks)


def _plan_positions(plan: Plan, layers: ModuleType) -> None:
    if table := getattr(layers, "SequenceParallelPositionEmbedding", None):
        plan.expect_known(layers, table.__name__)
        plan.wrap(table, "forward", partial(_positions, layers))


PATCHES = (
    Patch(NAME, "megatron.training", _plan_training),
    Patch(NAME, "megatron.model.gpt_model", _plan_model),
    Patch(NAME, "megatron.core.tensor_parallel.layers", _plan_positions),
)
