"""`--attention sdpa`: core attention in torch's fused kernel, which never stores the scores."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import flash, masks, torch_attention
from megatron_kernels.megatron.fusions.alibi import Slopes, note_slopes, slopes_of
from megatron_kernels.megatron.fusions.fusion import Fusion, Run
from megatron_kernels.megatron.fusions.torch_attention import Problem, Verdict
from megatron_kernels.megatron.patching import Edit

_KNOWN_PARTS = {"FusedScaleMaskSoftmax", "Dropout", "SoftmaxDropout"}
_PADDING = (
    "a mask that is not causal can hide a whole row, for which some versions of torch give NaN"
)
_ROUNDED_ALIBI = (
    "it computes ALiBi exactly, where the fork rounds it to 16 bits. For a new model, add "
    "`--enable fp32-positions`"
)


def _needs_fp32_positions(dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and "fp32-positions" not in patching.record.applied


def _verdict(attention: Any, problem: Problem, slopes: Slopes | None = None) -> Verdict:
    parts = attention.scale_mask_softmax, attention.attention_dropout
    if not masks.is_causal(attention.attn_mask_type):
        verdict = Verdict(_PADDING)
    elif problem.alibi and _needs_fp32_positions(problem.dtype):
        verdict = Verdict(_ROUNDED_ALIBI)
    elif problem.alibi and slopes is None:
        verdict = Verdict("the layers' bias is not plain ALiBi")
    elif not {type(part).__name__ for part in parts} <= _KNOWN_PARTS:
        verdict = Verdict("the layers have a softmax or a dropout of another class")
    else:
        verdict = torch_attention.examine(problem)
    if verdict.obstacle:
        patching.warn(f"sdpa is not used: {verdict.obstacle}")
    return verdict


def _beyond_causal(attention: Any, mask: Tensor | None, length: int) -> Tensor | None:
    mask = masks.crop(mask, length, length)
    causal = masks.is_causal(attention.attn_mask_type)
    return masks.simplify(mask, length, length).mask if causal else mask


def _dropout_p(attention: Any) -> float:
    return attention.attention_dropout.p if attention.training else 0.0


def _attend(
    attention: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    verdict: Verdict,
    slopes: Slopes | None = None,
) -> Tensor:
    scale = (attention.scale_mask_softmax.scale or 1.0) / attention.norm_factor
    dropout_p = _dropout_p(attention)
    with torch_attention.dropout_seed(attention) if dropout_p else contextlib.nullcontext():
        context = torch_attention.attend(
            q, k, v, scale, dropout_p, mask, slopes, verdict.takes_groups
        )
    return context.flatten(2)


def _core_forward(
    original: Callable[..., Tensor], self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any
) -> Tensor:
    """deepspeedai's CoreAttention."""
    if len(q) == len(k):  # decoding has one row of scores, and nothing to save
        extra_mask = _beyond_causal(self, mask, len(q))
        verdict = _verdict(self, torch_attention.problem_of(q, k, _dropout_p(self), extra_mask))
        if not verdict.obstacle:
            return _attend(self, q, k, v, extra_mask, verdict)
    return original(self, *torch_attention.for_stored_scores(q, k, v), mask)


def _whole_forward(
    original: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    layer_past: Any = None,
    get_key_value: bool = False,
    encoder_output: Tensor | None = None,
    alibi: Tensor | None = None,
) -> Any:
    """BigScience's ParallelAttention, which has no separate core."""
    x, features = hidden_states, self.hidden_size_per_attention_head
    if layer_past is None and not get_key_value:
        mask = _beyond_causal(self, attention_mask, len(x))
        extras = _dropout_p(self) > 0, mask is not None, alibi is not None
        slopes = None if alibi is None else slopes_of(self, alibi)
        verdict = _verdict(self, Problem(x.device, x.dtype, len(x), features, 1, *extras), slopes)
        if not verdict.obstacle:
            q, k, v = self.query_key_value(x)[0].unflatten(-1, (-1, 3, features)).unbind(3)
            if self.position_embedding_type.name == "rotary":
                q, k = _rotate(self, q, k)
            return self.dense(_attend(self, q, k, v, mask, verdict, slopes))
    return original(
        self,
        x,
        attention_mask,
        layer_past=layer_past,
        get_key_value=get_key_value,
        encoder_output=encoder_output,
        alibi=alibi,
    )


def _rotate(attention: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    from megatron.model import transformer

    cos, sin = attention.rotary_emb(q, seq_len=len(q))
    rotated = transformer.apply_rotary_pos_emb_torch(q.flatten(1, 2), k.flatten(1, 2), cos, sin)
    return rotated[0].view(q.shape), rotated[1].view(k.shape)


def _plan(transformer: ModuleType) -> list[Edit]:
    masks.expect_known_softmax("megatron.model.fused_softmax")
    if hasattr(transformer, "CoreAttention"):
        patching.expect_known(transformer, "CoreAttention.forward")
        return [patching.wrap(transformer.CoreAttention, "forward", _core_forward)]
    patching.expect_known(transformer, "ParallelAttention.forward")
    return [
        patching.after_init(transformer.ParallelTransformerLayer, note_slopes),
        patching.wrap(transformer.ParallelAttention, "forward", _whole_forward),
    ]


def _obstacle(run: Run) -> str | None:
    if reason := run.fpdt or flash.forks_own(run):
        return reason
    if not run.is_causal:
        return _PADDING
    if run.positions == "alibi" and _needs_fp32_positions(run.dtype):
        return _ROUNDED_ALIBI
    if run.ahead:
        return "the job's device has yet to be tried"
    problem = flash.problem_of(run)
    return torch_attention.examine(problem._replace(masked=masks.has_documents(run))).obstacle


SDPA = Fusion(
    "sdpa",
    {"megatron.model.transformer": _plan},
    wanted=lambda run: not flash.FLASH_SDPA.wanted(run),
    obstacle=_obstacle,
    opt_in=True,
    is_ours=False,
)
