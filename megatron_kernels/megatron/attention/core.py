"""Core attention, from Q, K and V to the context: in torch's fused kernel, or by stored scores.

`owner` is the fork's module that has the softmax and the dropout as its children.
"""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.checks.attention import Problem
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.attention import alibi, masks, sdpa, softmax
from megatron_kernels.megatron.attention.alibi import Bias

_CORE_PARALLEL = "megatron.core.tensor_parallel"
NOT_CAUSAL = (
    "a mask that is not causal can hide a whole row, for which some versions of torch give NaN"
)
ROUNDED_ALIBI = (
    "it computes ALiBi exactly, where the fork rounds it to 16 bits. For a new model, add "
    "`--enable fp32-positions`"
)


def attend(
    owner: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Bias | None = None,
    *,
    may_be_edited: bool,
) -> Tensor:
    """Returns [sequence, batch, heads * features]. K and V may have fewer heads than Q.

    `may_be_edited` says that the user's code gets the result, and so might write to it.
    """
    # Decoding has one row of scores, and nothing to save.
    if len(q) == len(k) and plain.holds("sdpa") and has_plain_children(owner, "sdpa"):
        context = _fused(owner, q, k, v, mask, bias)
        if context is not None:
            return merge_heads(context, may_be_edited)

    q, k, v = sdpa.for_stored_scores(q, k, v)
    scores = _scores(owner, q, k, mask, bias)
    if _drops_in_softmax(owner, mask):
        with dropout_seed(owner, rate := _rate(owner)):
            weights = softmax.probabilities(owner.scale_mask_softmax, scores, mask, rate)
    else:
        weights = owner.scale_mask_softmax(scores, mask)
        with dropout_seed(owner):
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


def dropout_seed(owner: Any, rate: float = 1) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which dropout uses this tensor-parallel rank's own generator.

    It does nothing at a rate of 0, or under sequence parallelism, which has already switched.
    """
    if not rate:
        return contextlib.nullcontext()
    transformer = sys.modules.get("megatron.model.transformer")
    if transformer is None:  # megatron-core
        is_split, parallel = owner.config.sequence_parallel, sys.modules[_CORE_PARALLEL]
    else:
        is_split = owner.__dict__.get("sequence_parallel")
        parallel = vars(transformer).get("tensor_parallel") or transformer.mpu
    return contextlib.nullcontext() if is_split else parallel.get_cuda_rng_tracker().fork()


def has_exact_alibi(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or "fp32-positions" in patching.record.applied


def _rate(owner: Any) -> float:
    dropout = owner.attention_dropout
    return dropout.p if dropout.training else 0.0


def has_plain_children(owner: Any, patch: str) -> bool:
    return (
        plain.is_plain(owner.scale_mask_softmax, patch, softmax.CLASS)
        and softmax.has_known_mask(owner.scale_mask_softmax, patch)
        and plain.is_plain(owner.attention_dropout, patch, "Dropout")
    )


def _drops_in_softmax(owner: Any, mask: Tensor | None) -> bool:
    return (
        plain.holds("attention-dropout")
        and has_plain_children(owner, "attention-dropout")
        and softmax.is_fused(owner.scale_mask_softmax, mask)
    )


def _fused(
    owner: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Bias | None
) -> Tensor | None:
    """Returns the context from torch's kernel, or None after a warning that says why not."""
    its_softmax, rate, slopes = owner.scale_mask_softmax, _rate(owner), bias and bias.slopes
    if not masks.is_causal(its_softmax.attn_mask_type):
        verdict = sdpa.Verdict(NOT_CAUSAL)
    elif bias and not slopes:
        exact = has_exact_alibi(q.dtype)
        verdict = sdpa.Verdict("the layers' bias is not plain ALiBi" if exact else ROUNDED_ALIBI)
    else:
        mask = masks.simplify(masks.crop(mask, len(q), len(k)), len(q), len(k)).mask
        verdict = sdpa.examine(Problem.of(q, k, v, rate, mask is not None, bool(slopes)))
    if verdict.obstacle:
        patching.warn(f"sdpa is not used: {verdict.obstacle}")
        return None
    scale = (its_softmax.scale or 1.0) / owner.norm_factor
    with dropout_seed(owner, rate):
        return sdpa.attend(verdict, q, k, v, scale, rate, mask, slopes)


def _scores(owner: Any, q: Tensor, k: Tensor, mask: Tensor | None, bias: Bias | None) -> Tensor:
    """Returns [batch, heads, queries, keys], with the bias added."""
    batch, heads = q.shape[1:3]
    start, factor = q.new_empty(()), 0.0  # with a factor of zero, it is not read
    if bias and bias.slopes and q.dtype != torch.float32:
        causal = masks.is_causal(owner.attn_mask_type)
        q, k = alibi.widen(q, k, bias.slopes, None if causal else masks.crop(mask, len(q), len(k)))
    elif bias:
        start, factor = bias.values[: batch * heads, :, : len(k)], bias.factor
    q, k = q.flatten(1, 2).transpose(0, 1), k.flatten(1, 2).permute(1, 2, 0)
    scores = torch.baddbmm(start, q, k, beta=factor, alpha=1 / owner.norm_factor)
    return scores.unflatten(0, (batch, heads))
