"""ParallelAttention, from a layer's normalized input to its output projection."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.attention import alibi, core, sdpa, softmax
from megatron_kernels.megatron.forks import is_bigscience
from megatron_kernels.megatron.model import rotary
from megatron_kernels.megatron.patching import Edit, Patch

_TRANSFORMER = "megatron.model.transformer"
_CORES = ("CoreAttention", "FlashAttention", "TritonAttention")


def _deepspeedai(
    thirds: bool,
    theirs: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    encoder_output: Tensor | None = None,
    inference_params: Any = None,
    rotary_pos_emb: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Replaces deepspeedai's ParallelAttention.forward, taking Q, K and V as views.

    Their gradient then takes one write, where the fork's slices take five.
    """
    if inference_params or not _splits_qkv(self):
        if thirds and self.use_gqa and encoder_output is None and plain.holds("grouped-query"):
            self = _with_a_key_for_each_head(self)
        rest = encoder_output, inference_params, rotary_pos_emb
        return theirs(self, hidden_states, attention_mask, *rest)

    q, k, v = _split(self, self.query_key_value(hidden_states)[0], thirds)
    if rotary_pos_emb is not None:
        q, k = rotary.by_angles(q, k, rotary_pos_emb)
    q, k, v = (x.flatten(2, 3) for x in (q, k, v.expand_as(k)))

    if self.use_flash_attn:
        with core.dropout_seed(self):
            context = self.core_attention_flash.attend(q, k, v)
        context = core.merge_heads(context, _is_seen(self))
    elif self.checkpoint_core_attention:
        inputs = (q, k, v) if plain.holds("sdpa") else sdpa.for_stored_scores(q, k, v)
        context = self._checkpointed_attention_forward(*inputs, attention_mask)
    else:
        owner = self.core_attention
        context = core.attend(owner, q, k, v, attention_mask, may_be_edited=_is_seen(self))
    return self.dense(context)


def _deepspeedai_core(
    theirs: Callable[..., Tensor], self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """Replaces deepspeedai's CoreAttention.forward with our attention, if a patch for it holds.

    Otherwise the fork's code runs, on Q, K and V in the layout that it would crash without.
    """
    if plain.holds("sdpa") or plain.holds("attention-dropout"):
        return core.attend(self, q, k, v, mask, may_be_edited=True)
    return theirs(self, *sdpa.for_stored_scores(q, k, v), mask)


def _bigscience(
    theirs: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    attention_mask: Any,
    layer_past: Any = None,
    get_key_value: bool = False,
    encoder_output: Tensor | None = None,
    alibi: Tensor | None = None,
) -> tuple[Any, Tensor | None]:
    rotates = self.position_embedding_type.name == "rotary"
    has_use = (
        plain.holds("sdpa")
        or plain.holds("attention-dropout")
        or (alibi is not None and "fp32-positions" in patching.record.applied)
        or (rotates and layer_past is not None and plain.holds("rope-cache"))
    )
    if not has_use or self.attention_type.name != "self_attn":
        rest = layer_past, get_key_value, encoder_output, alibi
        return theirs(self, hidden_states, attention_mask, *rest)

    mixed = self.query_key_value(hidden_states)[0]
    q, k, v = mixed.unflatten(-1, (-1, 3, self.hidden_size_per_attention_head)).unbind(3)
    if layer_past is not None:
        k, v = (torch.cat([old.type_as(x), x]) for old, x in zip(layer_past, (k, v), strict=True))
    cached = k, v  # from before the rotation
    if get_key_value:
        first_query = 0 if layer_past is None else len(k) - 1
        attention_mask = attention_mask[..., first_query : len(k), : len(k)]
    if rotates:
        cos, sin = self.rotary_emb(v, seq_len=len(k))
        q, k = rotary.by_tables(q, k, cos, sin, self.bf16)

    bias = None if alibi is None else _bias(self, alibi, q.dtype)
    context = core.attend(self, q, k, v, attention_mask, bias, may_be_edited=_is_seen(self))
    output, output_bias = self.dense(context)
    return ([output, cached] if get_key_value else output), output_bias


def _is_seen(attention: Any) -> bool:
    """Says whether code of the user's gets the input of the output projection."""
    return plain.obstacle(attention.dense, "sdpa", ["RowParallelLinear"]) is not None


def _splits_qkv(attention: Any) -> bool:
    if not plain.holds("qkv") or attention.enable_ds_sequence_parallel:
        return False
    child = attention.core_attention_flash if attention.use_flash_attn else attention.core_attention
    return (
        attention.attention_type.name == "self_attn"
        and not type(child).__name__.startswith("FlashSelfAttention")  # the real package's
        and plain.is_stock(attention, "qkv", "ParallelAttention")
        and plain.is_plain(child, "qkv", *_CORES)
    )


def _split(attention: Any, mixed: Tensor, thirds: bool) -> tuple[Tensor, ...]:
    """Returns views of the shape [sequence, batch, groups, heads in a group, features]."""
    features, heads = attention.hidden_size_per_attention_head, attention.num_key_value_groups
    if thirds and heads == 1:
        return mixed.unflatten(-1, (3, -1, 1, features)).unbind(2)
    return mixed.unflatten(-1, (-1, heads + 2, features)).split([heads, 1, 1], dim=3)


def _with_a_key_for_each_head(attention: Any) -> Any:
    """Returns grouped attention as the ungrouped kind, which the fork can cut into thirds."""

    def project(x: Tensor) -> tuple[Tensor, Tensor | None]:
        mixed, bias = attention.query_key_value(x)
        q, k, v = _split(attention, mixed, thirds=False)
        return torch.stack([q, k.expand_as(q), v.expand_as(q)], dim=2).flatten(2), bias

    return patching.variant(attention, query_key_value=project, use_gqa=False)


def _bias(attention: Any, values: Tensor, dtype: torch.dtype) -> alibi.Bias:
    divisor = attention.layer_number if attention.apply_query_key_layer_scaling else 1
    if not core.has_exact_alibi(dtype):
        return alibi.Bias(values, 1 / divisor, None)
    transformer = sys.modules[_TRANSFORMER]

    def build(length: int) -> Tensor:
        heads = transformer.get_args().num_attention_heads
        return transformer.ParallelTransformerLayer._build_alibi_tensor(length, heads, 1)

    # Rounded, so that the layers find each other's features in the cache.
    slopes = alibi.slopes_of(values, build, unit=round(attention.norm_factor / divisor, 9))
    if slopes is None and dtype != torch.float32:
        patching.warn("fp32-positions is not applied: the layers' bias is not plain ALiBi")
    return alibi.Bias(values, 1 / divisor, slopes)


# deepspeedai's own fork takes Q, K and V for the thirds of one projection; argonne-lcf's does not.
_FORWARDS = {thirds: partial(_deepspeedai, thirds) for thirds in (False, True)}


def slices_in_thirds(transformer: ModuleType) -> bool:
    return patching.contains(transformer.ParallelAttention, "mixed_x_layer.shape[-1] // 3")


def _plan(transformer: ModuleType, when: Callable[[ModuleType], bool]) -> list[Edit]:
    if not when(transformer):
        return []
    patching.expect_known(transformer, "ParallelAttention.forward")
    forward = _bigscience if is_bigscience() else _FORWARDS[slices_in_thirds(transformer)]
    return [patching.wrap(transformer.ParallelAttention, "forward", forward)]


_plan_bigscience = partial(_plan, when=lambda _: is_bigscience())


def _plan_qkv(transformer: ModuleType) -> list[Edit]:
    for helper in () if is_bigscience() else ("split_tensor", "repeat_kv"):
        patching.expect_known(transformer, f"ParallelAttention.{helper}")
    return _plan(transformer, lambda _: not is_bigscience())


def _plan_core(transformer: ModuleType) -> list[Edit]:
    softmax.expect_known_calls(sys.modules[softmax.MODULE])
    if is_bigscience():
        return _plan_bigscience(transformer)
    patching.expect_known(transformer, "CoreAttention.forward")
    return [patching.wrap(transformer.CoreAttention, "forward", _deepspeedai_core)]


def _plan_strided(transformer: ModuleType) -> list[Edit]:
    if not slices_in_thirds(transformer):
        return []
    patching.expect(transformer.CoreAttention, "key_layer, value_layer, attention_mask):")
    return [patching.wrap(transformer.CoreAttention, "forward", _deepspeedai_core)]


PATCHES = (
    Patch("attention-dropout", _TRANSFORMER, _plan_core),
    Patch("sdpa", _TRANSFORMER, _plan_core),
    Patch("sdpa", softmax.MODULE, softmax.expect_known_formula),
    Patch("qkv", _TRANSFORMER, _plan_qkv),
    Patch("strided-attention", _TRANSFORMER, _plan_strided),
    Patch("grouped-query", _TRANSFORMER, partial(_plan, when=slices_in_thirds)),
    Patch("fp32-positions", _TRANSFORMER, _plan_bigscience),
    Patch("rope-cache", _TRANSFORMER, _plan_bigscience),
)
