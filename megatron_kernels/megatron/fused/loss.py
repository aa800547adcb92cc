"""Megatron's cross entropy on our kernel."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.patching import Session

NAME, FUNCTION = "cross-entropy", "vocab_parallel_cross_entropy"


def of_logits(
    session: Session,
    logits: Tensor,
    target: Tensor,
    group: Any,
    label_smoothing: float = 0.0,
    **options: Any,
) -> Any:
    terms = logits, target, our_smoothing(label_smoothing, logits.shape[-1], group)
    return session.run(NAME, mk.vocab_parallel_cross_entropy, *terms, group=group, **options)


def our_smoothing(theirs: float, words_on_rank: int, group: Any) -> float:
    """Megatron spreads it over the wrong words only; torch's convention, ours, over all."""
    vocabulary = words_on_rank * (1 if group is None else dist.get_world_size(group))
    return theirs and theirs * vocabulary / (vocabulary - 1)
