"""Core attention, from Q, K and V to the context: in torch's fused kernel where that may run.

Otherwise it takes *stored scores*: two matrix products, with the softmax between them.

Tensors are [sequence, batch, heads, features]. `owner` is the fork's module that has the softmax
and the dropout as its children.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.attention import alibi, choice, kernels, masks
from megatron_kernels.attention.alibi import Bias
from megatron_kernels.attention.trial import Problem
from megatron_kernels.megatron.fused import softmax
from megatron_kernels.megatron.patching import Session, plain

SDPA, DROPOUT = "sdpa", "attention-dropout"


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
    # Decoding has a single row of scores, so a fused kernel would save no memory.
    if len(q) == len(k) and session.holds(SDPA) and has_plain_children(session, owner, SDPA):
        context = _fused(session, owner, q, k, v, mask, bias, factor, seeds)
        if context is not None:
            return merge_heads(context, may_be_edited)

    q, k, v = for_stored_scores(q, k, v)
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


def for_stored_scores(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Returns Q, K and V with K and V repeated for each head, and batch and heads mergeable."""
    heads = q.shape[2]
    return tuple(
        kernels.repeated(x, heads).flatten(1, 2).unflatten(1, (-1, heads)) for x in (q, k, v)
    )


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
    where the whole layer runs with this rank's generator already.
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
    if why := softmax.obstacle(session, its_softmax, mask, SDPA):
        verdict = kernels.Verdict(why)
    elif bias and not slopes:
        verdict = kernels.Verdict(bias.obstacle)
    else:
        sight = softmax.sight_of(its_softmax, mask, len(q), len(k))
        if sight.documents and sight.documents.batch != q.shape[1]:  # the rows share one mask
            sight = sight._replace(mask=sight.hidden(len(q), len(k), q.device), documents=None)
        verdict = choice.verdict(session.verdicts, Problem.of(q, k, v, rate, sight, bool(slopes)))
    if verdict.obstacle:
        session.decline(SDPA, verdict.obstacle)
        return None
    session.use(SDPA)
    scale = (its_softmax.scale or 1.0) * factor
    with dropout_seed(seeds, rate):
        return kernels.attend(verdict, q, k, v, scale, rate, sight, slopes)


def _scores(
    owner: Any, q: Tensor, k: Tensor, mask: Tensor | None, bias: Bias | None, factor: float
) -> Tensor:
    """Returns [batch, heads, queries, keys], with the bias added."""
    batch, heads = q.shape[1:3]
    start, beta = q.new_empty(()), 0.0  # with a factor of zero, it is not read
    if bias and bias.slopes and q.dtype != torch.float32:
        causal = softmax.is_causal(owner)
        q, k = alibi.widen(q, k, bias.slopes, None if causal else masks.crop(mask, len(q), len(k)))
    elif bias:
        start, beta = bias.values[: batch * heads, :, : len(k)], bias.factor
    q, k = q.flatten(1, 2).transpose(0, 1), k.flatten(1, 2).permute(1, 2, 0)
    scores = torch.baddbmm(start, q, k, beta=beta, alpha=factor)
    return scores.unflatten(0, (batch, heads))
