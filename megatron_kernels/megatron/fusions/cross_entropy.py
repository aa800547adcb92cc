"""Our cross entropy in place of the forks' and megatron-core's."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import torch_private
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions.fusion import ROWS, Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit

_TENSOR_PARALLEL = "megatron.core.tensor_parallel.cross_entropy"
_LOSS = ("vocab_parallel_cross_entropy", "_VocabParallelCrossEntropy")


class PendingLogits(Tensor):
    """Stands where the logits would be, until our loss brings the targets; see logits.py."""

    __torch_function__ = torch_private.no_torch_function

    loss: Callable[[Tensor, Tensor, Any], Tensor]  # of this tensor, the targets and the group

    def float(self) -> Tensor:
        return self


class HalfLogits(Tensor):
    """Logits on their way to our loss, which reads them as fp32: `.float()` need not copy."""

    __torch_function__ = torch_private.no_torch_function

    def float(self) -> Tensor:
        return self


def _loss(logits: Tensor, target: Tensor, group: Any, label_smoothing: float = 0.0) -> Tensor:
    ranks = 1 if group is None else dist.get_world_size(group)
    group = group if ranks > 1 else None
    if isinstance(logits, PendingLogits):  # only from the known GPT heads, which do not smooth
        return logits.loss(logits, target, group)
    if isinstance(logits, HalfLogits):
        logits = logits.as_subclass(Tensor)
    if label_smoothing:
        # Megatron spreads it over the wrong words only; torch's convention, ours, over all.
        vocabulary = logits.shape[-1] * ranks
        label_smoothing *= vocabulary / (vocabulary - 1)
    return mk.vocab_parallel_cross_entropy(logits, target, label_smoothing, group=group)


def _plan_loss(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, *_LOSS)
    get_group = module.get_tensor_model_parallel_group

    def vocab_parallel_cross_entropy(
        vocab_parallel_logits: Tensor,
        target: Tensor,
        label_smoothing: float = 0.0,
        tp_group: Any = None,
    ) -> Tensor:
        group = get_group() if tp_group is None else tp_group
        return _loss(vocab_parallel_logits, target, group, label_smoothing)

    return [Edit(module, "vocab_parallel_cross_entropy", vocab_parallel_cross_entropy)]


def _plan_core_loss(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, "VocabParallelCrossEntropy")
    return _plan_loss(module)


def _plan_core_fused_loss(module: ModuleType) -> list[Edit]:
    name = "fused_vocab_parallel_cross_entropy"
    steps = ("logits_max", "predicted_logits", "cross_entropy_loss", "gradients")
    patching.expect_known(module, name, _LOSS[1], *(f"calculate_{step}" for step in steps))
    patching.expect_known(_TENSOR_PARALLEL, "VocabParallelCrossEntropy")

    def fused(vocab_parallel_logits: Tensor, target: Tensor, tp_group: Any) -> Tensor:
        return _loss(vocab_parallel_logits, target, tp_group)

    return [Edit(module, name, fused)]


class _GatherSequence(torch.autograd.Function):
    """Every rank computes the same total from the result, so each keeps its own part's gradient."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.start, ctx.length = dist.get_rank(group) * len(part), len(part)
        whole = part.new_empty(dist.get_world_size(group) * len(part), *part.shape[1:])
        dist.all_gather_into_tensor(whole, part, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.narrow(0, ctx.start, ctx.length), None


def _plan_ulysses(module: ModuleType) -> list[Edit]:
    name = "vocab_sequence_parallel_cross_entropy"
    patching.expect_known(module, name, "_VocabSequenceParallelCrossEntropy")

    def loss(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
        own = _loss(vocab_parallel_logits, target, None)  # the fork ignores the smoothing too
        return _GatherSequence.apply(own, module.get_sequence_parallel_group())

    return [Edit(module, name, loss)]


def _splits_loss(run: Run) -> bool:
    split = run.option("ds_sequence_parallel_size", 1) > 1
    return split and run.is_gpt and not run.is_pipeline_model


def loss_of(run: Run) -> Fusion:
    return ULYSSES_LOSS if _splits_loss(run) else CROSS_ENTROPY


def warm_up_targets(run: Run) -> Tensor:
    return torch.zeros(ROWS, 2, dtype=torch.long, device=run.device)


def _warm_up(run: Run) -> Calls:
    from megatron_kernels.megatron.fusions import logits  # which builds on this module

    if dtype := logits.dtype_at_loss(run):
        words = run.args.padded_vocab_size // run.ranks
        yield mk.vocab_parallel_cross_entropy(run.rows(words, dtype), warm_up_targets(run))


CROSS_ENTROPY = Fusion(
    "cross-entropy",
    {_TENSOR_PARALLEL: _plan_loss, "megatron.mpu.cross_entropy": _plan_loss},
    {
        _TENSOR_PARALLEL: _plan_core_loss,
        "megatron.core.fusions.fused_cross_entropy": _plan_core_fused_loss,
    },
    wanted=lambda run: not _splits_loss(run),
    obstacle=lambda run: run.fpdt,
    warm_up=_warm_up,
)
ULYSSES_LOSS = Fusion(
    "ulysses-loss",
    {"megatron.core.sequence_parallel.cross_entropy": _plan_ulysses},
    wanted=_splits_loss,
    obstacle=lambda run: run.fpdt,
    warm_up=_warm_up,
)
