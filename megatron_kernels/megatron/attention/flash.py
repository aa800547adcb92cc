"""deepspeedai's --use-flash-attn… flags, through sdpa where their package is missing.

The fork's own flash path then runs, and Ulysses with it, around a module of ours.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.checks.attention import Problem
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.attention import sdpa
from megatron_kernels.megatron.attention.sdpa import Verdict
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.patching import Edit, Patch, record

_TRANSFORMER = "megatron.model.transformer"
_BUILDER = "use_flash_attn_builder"
# For each of the other flags, what the fork imports, or sets to None.
_FUNCTIONS = {
    "use_flash_attn_v1": "flash_attn_unpadded_func",
    "use_flash_attn_v2": "flash_attn_varlen_func",
    "use_flash_attn_triton": "flash_attn_func",
}


class FlashAttention(torch.nn.Module):
    """Causal attention on [batch, sequence, heads, features]."""

    def __init__(self, causal: bool, attention_dropout: float) -> None:
        super().__init__()
        assert causal, "the fork asks for flash attention only in causal layers"
        self.dropout_p = attention_dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1).contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns causal attention of tensors that are [sequence, batch, heads, features]."""
        scale, dropout_p = q.shape[-1] ** -0.5, self.dropout_p if self.training else 0.0
        if len(q) == len(k):
            found = verdict(Problem.of(q, k, v, dropout_p))
            if not found.obstacle:
                return sdpa.attend(found, q, k, v, scale, dropout_p)
            patching.warn(f"flash-sdpa stores the scores: {found.obstacle}")
        q, k, v = (x.permute(1, 2, 0, 3) for x in sdpa.for_stored_scores(q, k, v))
        return (_probabilities(q @ k.mT, scale, dropout_p) @ v).permute(2, 0, 1, 3)


class TritonAttention(FlashAttention):
    """A stand-in for the fork's Triton attention, which has the sequence first and no dropout."""

    def __init__(self, causal: bool, attention_dropout: float) -> None:
        super().__init__(causal, 0.0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v).flatten(2).contiguous()


def _probabilities(scores: Tensor, scale: float, dropout_p: float) -> Tensor:
    if "softmax" not in record.off:
        return mk.scaled_masked_softmax(scores, None, scale, causal=True, dropout_p=dropout_p)
    queries, keys = scores.shape[-2:]
    future = scores.new_ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)
    probabilities = (scores.float() * scale).masked_fill(future, -torch.inf).softmax(-1)
    return F.dropout(probabilities.to(scores.dtype), dropout_p)


def verdict(problem: Problem) -> Verdict:
    return Verdict("sdpa is switched off") if "sdpa" in record.disabled else sdpa.examine(problem)


class _Builder:
    """A dummy op builder, which gets the fork's constructor past its check for flash attention."""

    def load(self) -> "_Builder":
        return self


def flag(job: Job) -> str | None:
    """Returns the flag that asks for flash attention, which only causal layers get."""
    return job.given(*_FUNCTIONS, _BUILDER) if job.is_causal else None


def stands_in(job: Job) -> bool:
    """Says whether the job asks for a flash attention whose package is missing."""
    if not flag(job):
        return False
    names = vars(sys.modules[_TRANSFORMER])
    if any(job.option(option) and names[name] is None for option, name in _FUNCTIONS.items()):
        return True
    try:
        return job.option(_BUILDER) and names["FlashAttentionBuilder"]().load() is None
    except Exception:  # each accelerator's builder fails in its own way
        return True


def _plan(transformer: ModuleType) -> list[Edit]:
    classes = {"FlashSelfAttention": FlashAttention, "FlashSelfAttentionTriton": TritonAttention}
    if not all(hasattr(transformer, name) for name in classes):
        return []
    patching.expect_known(transformer, *classes)
    ours: dict[str, object] = {**classes, **dict.fromkeys(_FUNCTIONS.values(), True)}
    ours["FlashAttentionBuilder"] = _Builder

    def construct(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not (stands_in(Job(transformer.get_args())) and plain.holds("flash-sdpa")):
            return original(*args, **kwargs)
        theirs = {name: getattr(transformer, name) for name in ours}
        vars(transformer).update(ours)
        try:
            original(*args, **kwargs)
        finally:
            vars(transformer).update(theirs)

    return [patching.wrap(transformer.ParallelAttention, "__init__", construct)]


plain.vouch_for(FlashAttention)
plain.vouch_for(TritonAttention)
PATCHES = (Patch("flash-sdpa", _TRANSFORMER, _plan),)
