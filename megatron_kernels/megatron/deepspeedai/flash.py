"""The --use-flash-attn… flags, through sdpa where their package is missing.

The fork's own flash path then runs, and Ulysses with it, around a module of ours.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.attention import choice, kernels
from megatron_kernels.attention.trial import Problem
from megatron_kernels.megatron.fused import attention
from megatron_kernels.megatron.legacy.layer import TRANSFORMER
from megatron_kernels.megatron.patching import Function, Fusion, Job, Plan, Session

NAME = "flash-sdpa"
_BUILDER = "use_flash_attn_builder"
# For each other flag, the function that the fork imports for it. It is None without the package.
_FUNCTIONS = {
    "use_flash_attn_v1": "flash_attn_unpadded_func",
    "use_flash_attn_v2": "flash_attn_varlen_func",
    "use_flash_attn_triton": "flash_attn_func",
}


class FlashAttention(torch.nn.Module):
    """Causal attention on [batch, sequence, heads, features]."""

    def __init__(self, session: Session, causal: bool, attention_dropout: float) -> None:
        super().__init__()
        assert causal, "the fork asks for flash attention only in causal layers"
        self.session, self.dropout_p = session, attention_dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1).contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns causal attention of tensors that are [sequence, batch, heads, features]."""
        scale, dropout_p = q.shape[-1] ** -0.5, self.dropout_p if self.training else 0.0
        if "sdpa" in self.session.options.disabled:
            self.session.decline(NAME, "sdpa is switched off, so the scores are stored")
        elif len(q) == len(k):
            problem = Problem.of(q, k, v, dropout_p, kernels.CAUSAL)
            found = choice.verdict(self.session.verdicts, problem)
            if not found.obstacle:
                self.session.use(NAME)
                return kernels.attend(found, q, k, v, scale, dropout_p)
            self.session.decline(NAME, f"{found.obstacle}, so the scores are stored")
        q, k, v = (x.permute(1, 2, 0, 3) for x in attention.for_stored_scores(q, k, v))
        return (_probabilities(self.session, q @ k.mT, scale, dropout_p) @ v).permute(2, 0, 1, 3)


class TritonAttention(FlashAttention):
    """A stand-in for the fork's Triton attention, which has the sequence first."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v).flatten(2).contiguous()


def _probabilities(session: Session, scores: Tensor, scale: float, dropout_p: float) -> Tensor:
    if "softmax" not in session.off:
        options = {"scale": scale, "causal": True, "dropout_p": dropout_p}
        return session.run("softmax", mk.scaled_masked_softmax, scores, **options)
    queries, keys = scores.shape[-2:]
    future = scores.new_ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)
    probabilities = (scores.float() * scale).masked_fill(future, -torch.inf).softmax(-1)
    return F.dropout(probabilities.to(scores.dtype), dropout_p)


class _Builder:
    """A dummy op builder, which gets the fork's constructor past its check for flash attention."""

    def load(self) -> "_Builder":
        return self


def flag(job: Job) -> str | None:
    """Returns the flag that asks for flash attention."""
    return job.given(*_FUNCTIONS, _BUILDER)


def _needs_ours(job: Job) -> bool:
    """Says whether the flag's package is missing, or would ignore the attention dropout."""
    if job.option("use_flash_attn_triton") and job.option("attention_dropout"):
        return True
    names = vars(sys.modules[TRANSFORMER])
    if any(job.option(option) and names[name] is None for option, name in _FUNCTIONS.items()):
        return True
    try:
        return job.option(_BUILDER) and names["FlashAttentionBuilder"]().load() is None
    except Exception:  # each accelerator's builder fails in its own way
        return True


def _plan(plan: Plan, transformer: ModuleType) -> None:
    classes = {"FlashSelfAttention": FlashAttention, "FlashSelfAttentionTriton": TritonAttention}
    if not all(hasattr(transformer, name) for name in classes):
        return
    plan.expect_known(transformer, *classes)
    ours: dict[str, Any] = dict.fromkeys(_FUNCTIONS.values(), True)
    ours["FlashAttentionBuilder"] = _Builder
    for name, cls in classes.items():
        plan.session.originals.vouch_for(cls)
        ours[name] = partial(cls, plan.session)

    def construct(session: Session, theirs: Function, *args: Any, **kwargs: Any) -> None:
        if not (_needs_ours(Job(transformer.get_args())) and session.holds(NAME)):
            return theirs(*args, **kwargs)
        with mock.patch.multiple(transformer, **ours):
            theirs(*args, **kwargs)

    plan.forward(transformer.ParallelAttention, "__init__", construct)


PATCHES = (Fusion(NAME, TRANSFORMER, _plan, is_vendors=True),)
