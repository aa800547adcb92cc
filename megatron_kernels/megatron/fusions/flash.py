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
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import torch_attention
from megatron_kernels.megatron.fusions.fusion import Fusion, Run
from megatron_kernels.megatron.fusions.torch_attention import Problem, Verdict
from megatron_kernels.megatron.patching import Edit, record

_TRANSFORMER = "megatron.model.transformer"
_BUILDER = "use_flash_attn_builder"
# For each of the other flags, what the fork imports, or sets to None.
_FUNCTIONS = {
    "use_flash_attn_v1": "flash_attn_unpadded_func",
    "use_flash_attn_v2": "flash_attn_varlen_func",
    "use_flash_attn_triton": "flash_attn_func",
}
_SWITCHED_OFF = "sdpa is switched off"


class FlashAttention(torch.nn.Module):
    """Causal attention on [batch, sequence, heads, features]."""

    def __init__(self, causal: bool, attention_dropout: float) -> None:
        super().__init__()
        assert causal, "the fork asks for flash attention only in causal layers"
        self.dropout_p = attention_dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1).contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """On [sequence, batch, heads, features]."""
        scale, dropout_p = q.shape[-1] ** -0.5, self.dropout_p if self.training else 0.0
        if len(q) == len(k):
            verdict = _verdict(torch_attention.problem_of(q, k, dropout_p))
            if not verdict.obstacle:
                return torch_attention.attend(
                    q, k, v, scale, dropout_p, takes_groups=verdict.takes_groups
                )
            patching.warn(f"flash-sdpa stores the scores: {verdict.obstacle}")
        q, k, v = (x.permute(1, 2, 0, 3) for x in torch_attention.for_stored_scores(q, k, v))
        return (_probabilities(q @ k.mT, scale, dropout_p) @ v).permute(2, 0, 1, 3).contiguous()


class TritonFlashAttention(FlashAttention):
    """The fork's Triton variant has the sequence first, and never drops."""

    def __init__(self, causal: bool, attention_dropout: float) -> None:
        super().__init__(causal, 0.0)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.attend(q, k, v).flatten(2)


def _probabilities(scores: Tensor, scale: float, dropout_p: float) -> Tensor:
    if "softmax" not in record.off:
        return mk.scaled_masked_softmax(scores, None, scale, causal=True, dropout_p=dropout_p)
    queries, keys = scores.shape[-2:]
    future = scores.new_ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)
    probabilities = (scores.float() * scale).masked_fill(future, -torch.inf).softmax(-1)
    return F.dropout(probabilities.to(scores.dtype), dropout_p)


def _verdict(problem: Problem) -> Verdict:
    return Verdict(_SWITCHED_OFF) if "sdpa" in record.disabled else torch_attention.examine(problem)


def is_stand_in(module: Any) -> bool:
    return isinstance(module, FlashAttention)


class _Builder:
    """Gets the fork's constructor past its checks that the package is there."""

    def load(self) -> "_Builder":
        return self


def _flag(run: Run) -> str | None:
    return run.given(*_FUNCTIONS, _BUILDER) if run.is_causal else None


def _package_is_missing(run: Run) -> bool:
    names = vars(sys.modules[_TRANSFORMER])
    if any(run.option(flag) and names[function] is None for flag, function in _FUNCTIONS.items()):
        return True
    try:
        return run.option(_BUILDER) and names["FlashAttentionBuilder"]().load() is None
    except Exception:  # each accelerator's builder fails in its own way
        return True


def forks_own(run: Run) -> str | None:
    """The flag that selects a flash attention which is not ours, if one does."""
    stands_in = FLASH_SDPA.name in record.applied and FLASH_SDPA.wanted(run)
    return None if stands_in else _flag(run)


def _plan(transformer: ModuleType) -> list[Edit]:
    classes = {
        "FlashSelfAttention": FlashAttention,
        "FlashSelfAttentionTriton": TritonFlashAttention,
    }
    if not all(hasattr(transformer, name) for name in classes):
        return []
    patching.expect_known(transformer, *classes)
    present = {**dict.fromkeys(_FUNCTIONS.values(), True), "FlashAttentionBuilder": _Builder}

    def construct(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not FLASH_SDPA.wanted(Run.current()):
            return original(*args, **kwargs)
        with patching.swapped(vars(transformer), **classes, **present):
            return original(*args, **kwargs)

    return [patching.wrap(transformer.ParallelAttention, "__init__", construct)]


def problem_of(run: Run) -> Problem:
    args = run.args
    heads = args.num_attention_heads
    return Problem(
        run.device,
        run.dtype,
        args.seq_length,
        args.kv_channels,
        group=heads // (run.option("num_key_value_heads", None) or heads),
        drops=run.training
        and args.attention_dropout > 0
        and not run.option("use_flash_attn_triton"),
        alibi=run.positions == "alibi",
    )


def _obstacle(run: Run) -> str | None:
    if run.ahead:
        return "the job's device has yet to be tried"
    obstacle = run.fpdt or _verdict(problem_of(run)).obstacle
    return obstacle and f"{obstacle}, so {_flag(run)} stores the scores"


FLASH_SDPA = Fusion(
    "flash-sdpa",
    {_TRANSFORMER: _plan},
    wanted=lambda run: bool(_flag(run)) and _package_is_missing(run),
    obstacle=_obstacle,
    is_ours=False,
)
