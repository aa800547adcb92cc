"""Megatron's cross entropy on our kernel."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.patching import Session

NAME, FUNCTION = "cross-entropy", "vocab_parallel_cross_entropy"


def of_logits(
    session: Session, logits: Tensor, target: Tensor, group: Any, label_smoothing: float = 0.0
) -> Tensor:
    ranks = 1 if group is None else dist.get_world_size(group)
    if label_smoothing:
        # Megatron spreads it over the wrong words only; torch's convention, ours, over all.
        vocabulary = logits.shape[-1] * ranks
        label_smoothing *= vocabulary / (vocabulary - 1)
    terms = logits, target, label_smoothing
    return session.run(NAME, mk.vocab_parallel_cross_entropy, *terms, group=group)
