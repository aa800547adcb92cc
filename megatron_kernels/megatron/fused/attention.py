"""Core attention, from Q, K and V to the context: in torch's fused kernel, or by stored scores.

Tensors are [sequence, batch, heads, features]. `owner` is the fork's module that has the softmax
and the dropout as its children.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.checks.attention import Problem
from megatron_kernels.megatron.fused import alibi, masks, sdpa, softmax
from megatron_kernels.megatron.fused.alibi import Bias
from megatron_kernels.megatron.patching import Session, plain

SDPA, DROPOUT = "sdpa", "attention-dropout"
_NOT_CAUSAL = (
    "a mask that is not causal can hide a whole row, for which some versions of torch give NaN"
)


def attend(
    session: Session,
    owner: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Bias | None = None,
    *,
    factor: float,
    seeds: Any,
    may_be_edited: bool,
) -> Tensor:
    """Returns [sequence, batch, heads * features]. K and V may have fewer heads than Q.

    `factor` multiplies the product of Q and K, and `seeds` is as for `dropout_seed`.
    `may_be_edited` says that the user's code gets the result, and so might write to it.
    """
    # Decoding has one row of scores, and nothing to save.
    if len(q) == len(k) and session.holds(SDPA) and has_plain_children(session, owner, SDPA):
        context = _fused(session, owner, q, k, v, mask, bias, factor, seeds)
        if context is not None:
            return merge_heads(context, may_be_edited)

    q, k, v = sdpa.for_stored_scores(q, k, v)
    scores = _scores(owner, q, k, mask, bias, factor)
    if _drops_in_softmax(session, owner, mask):
        if rate := _rate(owner):
            session.use(DROPOUT)
        with dropout_seed(seeds, rate):
            weights = softmax.probabilities(session, owner.scale_mask_softmax, scores, mask, rate)
    else:
        weights = owner.scale_mask_softmax(scores, mask)
        with dropout_seed(seeds):
            weights = owner.attention_dropout(weights)
    context = torch.bmm(weights.flatten(0, 1), v.flatten(1, 2).transpose(0, 1))
    return context.transpose(0, 1).reshape(*q.shape[:2], -1).contiguous()


def merge_heads(context: Tensor, may_be_edited: bool) -> Tensor:
    """Flattens the heads and their features into one axis, in a copy if the user may write to it.

    A fused kernel keeps its own result for the backward pass.
    """
    if may_be_edited:
        return context.clone(memory_format=torch.contiguous_format).flatten(2)
    return context.contiguous().flatten(2)


def dropout_seed(seeds: Any, rate: float = 1) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which dropout uses this tensor-parallel rank's own generator.

    `seeds` is the fork's module that has those generators. It is None under sequence parallelism,
    which has already switched.
    """
    return seeds.get_cuda_rng_tracker().fork() if seeds and rate else contextlib.nullcontext()


def is_seen(session: Session, projection: Any) -> bool:
    """Says whether code of the user's gets the input of attention's output projection."""
    return plain.obstacle(session, projection, SDPA, ["RowParallelLinear"]) is not None


def _rate(owner: Any) -> float:
    dropout = owner.attention_dropout
    return dropout.p if dropout.training else 0.0


def has_plain_children(session: Session, owner: Any, patch: str) -> bool:
    return (
        plain.is_plain(session, owner.scale_mask_softmax, patch, softmax.CLASS)
        and softmax.has_known_mask(session, owner.scale_mask_softmax, patch)
        and plain.is_plain(session, owner.attention_dropout, patch, "Dropout")
    )


def _drops_in_softmax(session: Session, owner: Any, mask: Tensor | None) -> bool:
    return (
        session.holds(DROPOUT)
        and has_plain_children(session, owner, DROPOUT)
        and softmax.is_fused(session, owner.scale_mask_softmax, mask)
    )


def _fused(
    session: Session,
    owner: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Bias | None,
    factor: float,
    seeds: Any,
) -> Tensor | None:
    """Returns the context from torch's kernel, or None after telling the session why not."""
    its_softmax, rate, slopes = owner.scale_mask_softmax, _rate(owner), bias and bias.slopes
    if not masks.is_causal(its_softmax.attn_mask_type):
        verdict = sdpa.Verdict(_NOT_CAUSAL)
    elif bias and not slopes:
        verdict = sdpa.Verdict(bias.obstacle)
    else:
        mask = masks.simplify(masks.crop(mask, len(q), len(k)), len(q), len(k)).mask
        verdict = sdpa.verdict(session, Problem.of(q, k, v, rate, mask is not None, bool(slopes)))
    if verdict.obstacle:
        session.decline(SDPA, verdict.obstacle)
        return None
    session.use(SDPA)
    scale = (its_softmax.scale or 1.0) * factor
    with dropout_seed(seeds, rate):
        return sdpa.attend(verdict, q, k, v, scale, rate, mask, slopes)


def _scores(
    owner: Any, q: Tensor, k: Tensor, mask: Tensor | None, bias: Bias | None, factor: float
) -> Tensor:
    """Returns [batch, heads, queries, keys], with the bias added."""
    batch, heads = q.shape[1:3]
    start, beta = q.new_empty(()), 0.0  # with a factor of zero, it is not read
    if bias and bias.slopes and q.dtype != torch.float32:
        causal = masks.is_causal(owner.attn_mask_type)
        q, k = alibi.widen(q, k, bias.slopes, None if causal else masks.crop(mask, len(q), len(k)))
    elif bias:
        start, beta = bias.values[: batch * heads, :, : len(k)], bias.factor
    q, k = q.flatten(1, 2).transpose(0, 1), k.flatten(1, 2).permute(1, 2, 0)
    scores = torch.baddbmm(start, q, k, beta=beta, alpha=factor)
    return scores.unflatten(0, (batch, heads))
