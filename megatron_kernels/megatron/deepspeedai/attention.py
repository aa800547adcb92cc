"""ParallelAttention, from a layer's normalized input to its output projection."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.deepspeedai import flash, rotary
from megatron_kernels.megatron.fused import attention, softmax
from megatron_kernels.megatron.fused.attention import DROPOUT, SDPA
from megatron_kernels.megatron.legacy.layer import SOFTMAX, TRANSFORMER, slices_in_thirds
from megatron_kernels.megatron.patching import Function, Fusion, Patch, Plan, Session, plain

_CORES = ("CoreAttention", "FlashAttention", "TritonAttention")


def _forward(
    thirds: bool,
    session: Session,
    theirs: Function,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    encoder_output: Tensor | None = None,
    inference_params: Any = None,
    rotary_pos_emb: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Replaces ParallelAttention.forward, taking Q, K and V as views.

    Their gradient then takes one write, where the fork's slices take five. `thirds` is the fork's
    order: all of Q, then K, then V, or else head by head. A checkpoint may have the other one.
    """
    stored = session.conventions.get("qkv", "thirds" if thirds else "heads") == "thirds"
    if inference_params or not _splits_qkv(session, self):
        is_grouped = thirds and self.use_gqa and session.holds("grouped-query")
        if encoder_output is None and (is_grouped or (stored != thirds and not self.use_gqa)):
            self = _in_the_forks_order(self, stored, thirds)
        rest = encoder_output, inference_params, rotary_pos_emb
        return theirs(self, hidden_states, attention_mask, *rest)

    session.use("qkv")
    q, k, v = _split(self, self.query_key_value(hidden_states)[0], stored)
    if rotary_pos_emb is not None:
        q, k = rotary.by_angles(session, q, k, rotary_pos_emb)
    q, k, v = (x.flatten(2, 3) for x in (q, k, v.expand_as(k)))

    is_seen = attention.is_seen(session, self.dense)
    if self.use_flash_attn:
        with attention.dropout_seed(_seeds(self)):
            context = attention.merge_heads(self.core_attention_flash.attend(q, k, v), is_seen)
    elif self.checkpoint_core_attention:
        inputs = (q, k, v) if session.holds(SDPA) else attention.for_stored_scores(q, k, v)
        context = self._checkpointed_attention_forward(*inputs, attention_mask)
    else:
        context = _attend(session, self.core_attention, q, k, v, attention_mask, is_seen=is_seen)
    return self.dense(context)


def _core_forward(session: Session, theirs: Function, self: Any, *qkv_and_mask: Any) -> Tensor:
    """Replaces CoreAttention.forward with our attention, if a patch for it holds.

    Otherwise the fork's code runs, on Q, K and V in the layout that it would crash without.
    """
    if session.holds(SDPA) or session.holds(DROPOUT):
        return _attend(session, self, *qkv_and_mask, is_seen=True)
    return theirs(self, *attention.for_stored_scores(*qkv_and_mask[:3]), qkv_and_mask[3])


def _attend(session: Session, core: Any, *qkv_and_mask: Any, is_seen: bool) -> Tensor:
    options = {"factor": 1 / core.norm_factor, "seeds": _seeds(core), "may_be_edited": is_seen}
    return attention.attend(session, core, *qkv_and_mask, **options)


def _seeds(module: Any) -> Any:
    is_split = module.__dict__.get("sequence_parallel")
    return None if is_split else sys.modules[TRANSFORMER].tensor_parallel


def _splits_qkv(session: Session, self: Any) -> bool:
    if not session.holds("qkv"):
        return False
    if self.enable_ds_sequence_parallel:
        return session.decline("qkv", "DeepSpeed's sequence parallelism has its own attention")
    child = self.core_attention_flash if self.use_flash_attn else self.core_attention
    if type(child).__name__.startswith("FlashSelfAttention"):
        return session.decline("qkv", "the flash-attn package attends")
    return (
        self.attention_type.name == "self_attn"
        and plain.is_stock(session, self, "qkv", "ParallelAttention")
        and plain.is_plain(session, child, "qkv", *_CORES)
    )


def _split(self: Any, mixed: Tensor, thirds: bool) -> tuple[Tensor, ...]:
    """Returns views of the shape [sequence, batch, groups, heads in a group, features]."""
    features, heads = self.hidden_size_per_attention_head, self.num_key_value_groups
    if thirds and heads == 1:
        return mixed.unflatten(-1, (3, -1, 1, features)).unbind(2)
    return mixed.unflatten(-1, (-1, heads + 2, features)).split([heads, 1, 1], dim=3)


def _in_the_forks_order(self: Any, stored: bool, thirds: bool) -> Any:
    """Returns a copy of the module whose projection is in the fork's order, and not grouped."""

    def project(x: Tensor) -> tuple[Tensor, Tensor | None]:
        mixed, bias = self.query_key_value(x)
        q, k, v = _split(self, mixed, stored)
        parts = [q, k.expand_as(q), v.expand_as(q)]
        return torch.stack(parts, dim=2 if thirds else 4).flatten(2), bias

    return patching.variant(self, query_key_value=project, use_gqa=False)


_FORWARDS = {thirds: partial(_forward, thirds) for thirds in (False, True)}


def _plan_forward(plan: Plan, transformer: ModuleType) -> None:
    plan.expect_known(transformer, "ParallelAttention.forward")
    plan.forward(transformer.ParallelAttention, "forward", _FORWARDS[slices_in_thirds(transformer)])


def _plan_qkv(plan: Plan, transformer: ModuleType) -> None:
    plan.expect_known(transformer, "ParallelAttention.split_tensor", "ParallelAttention.repeat_kv")
    _plan_forward(plan, transformer)


def _plan_groups(plan: Plan, transformer: ModuleType) -> None:
    if slices_in_thirds(transformer):
        _plan_forward(plan, transformer)


def _plan_core(plan: Plan, transformer: ModuleType) -> None:
    softmax.expect_known_calls(plan, sys.modules[SOFTMAX])
    plan.expect_known(transformer, "CoreAttention.forward")
    plan.forward(transformer.CoreAttention, "forward", _core_forward)


def _plan_strided(plan: Plan, transformer: ModuleType) -> None:
    if slices_in_thirds(transformer):
        patching.expect(transformer.CoreAttention, "key_layer, value_layer, attention_mask):")
        plan.forward(transformer.CoreAttention, "forward", _core_forward)


PATCHES = (
    Fusion(DROPOUT, TRANSFORMER, _plan_core),
    Fusion(SDPA, TRANSFORMER, _plan_core, flash.flag, is_vendors=True),
    Fusion("qkv", TRANSFORMER, _plan_qkv, lambda job: job.given("ds_sequence_parallel_fpdt")),
    Patch("strided-attention", TRANSFORMER, _plan_strided),
    Patch("grouped-query", TRANSFORMER, _plan_groups),
    Patch("qkv-order", TRANSFORMER, _plan_forward),
)
