"""Our cross entropy in place of the forks' functions."""

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.patching import Edit, Patch

FUNCTION, ULYSSES_FUNCTION = "vocab_parallel_cross_entropy", "vocab_sequence_parallel_cross_entropy"
MODULE = "megatron.core.tensor_parallel.cross_entropy"
BIGSCIENCE_MODULE = "megatron.mpu.cross_entropy"
ULYSSES_MODULE = "megatron.core.sequence_parallel.cross_entropy"


def of_logits(logits: Tensor, target: Tensor, group: Any, label_smoothing: float = 0.0) -> Tensor:
    ranks = 1 if group is None else dist.get_world_size(group)
    if label_smoothing:
        # Megatron spreads it over the wrong words only; torch's convention, ours, over all.
        vocabulary = logits.shape[-1] * ranks
        label_smoothing *= vocabulary / (vocabulary - 1)
    return mk.vocab_parallel_cross_entropy(logits, target, label_smoothing, group=group)


class GatherSequence(torch.autograd.Function):
    """Gathers the ranks' parts of a sequence.

    Backward keeps only the gradient of this rank's part, since every rank computes the same total
    from the result.
    """

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.start, ctx.length = dist.get_rank(group) * len(part), len(part)
        whole = part.new_empty(dist.get_world_size(group) * len(part), *part.shape[1:])
        dist.all_gather_into_tensor(whole, part, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.narrow(0, ctx.start, ctx.length), None


def _plan(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, FUNCTION, "_VocabParallelCrossEntropy")

    def loss(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
        group = module.get_tensor_model_parallel_group()
        return of_logits(vocab_parallel_logits, target, group, label_smoothing)

    return [plain.substitute("cross-entropy", module, FUNCTION, loss)]


def _plan_ulysses(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, ULYSSES_FUNCTION, "_VocabSequenceParallelCrossEntropy")

    def loss(vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0) -> Tensor:
        own = of_logits(vocab_parallel_logits, target, None)  # the fork ignores the smoothing too
        return GatherSequence.apply(own, module.get_sequence_parallel_group())

    return [plain.substitute("ulysses-loss", module, ULYSSES_FUNCTION, loss)]


PATCHES = (
    Patch("cross-entropy", MODULE, _plan),
    Patch("cross-entropy", BIGSCIENCE_MODULE, _plan),
    Patch("ulysses-loss", ULYSSES_MODULE, _plan_ulysses),
)
