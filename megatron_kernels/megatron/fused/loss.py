"""Megatron's cross entropy on our kernel."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.patching import Session

NAME, LINEAR, FUNCTION = "cross-entropy", "linear-cross-entropy", "vocab_parallel_cross_entropy"
SHARE = 16  # logits that fill more than this part of the device get the linear loss


def wants_linear(session: Session, logits: int, dtype: torch.dtype) -> bool:
    """Says whether to spend a matrix product on never holding this many logits.

    It goes by the device's size, and not by what is free, so that every start chooses alike.
    """
    if not session.holds(LINEAR):
        return False
    if LINEAR in session.options.enabled or logits * dtype.itemsize > session.memory / SHARE:
        return True
    return session.decline(LINEAR, f"the logits fit in 1/{SHARE} of the device's memory")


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
