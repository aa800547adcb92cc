"""deepspeedai's Q, K and V, from their projection to core attention with no wasted pass.

The fork cuts them out with three slices, whose gradients are three zero fills and two adds; here
that is one write. Q and K are rotated in one launch, and grouped K and V are not repeated for sdpa.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fixes.attention import slices_in_thirds
from megatron_kernels.megatron.fusions import flash, rotary, sdpa, torch_attention
from megatron_kernels.megatron.fusions.fusion import Fusion, Run
from megatron_kernels.megatron.patching import Edit


def _split(attention: Any, mixed: Tensor, thirds: bool) -> tuple[Tensor, ...]:
    """Views of the shape [s, b, groups, heads in a group, d]."""
    features, heads = attention.hidden_size_per_attention_head, attention.num_key_value_groups
    if thirds and heads == 1:
        return mixed.unflatten(-1, (3, -1, 1, features)).unbind(2)
    return mixed.unflatten(-1, (-1, heads + 2, features)).split([heads, 1, 1], dim=3)


def _rotate(transformer: ModuleType, q: Tensor, k: Tensor, angles: Any) -> tuple[Tensor, Tensor]:
    """Returns [s, b, heads, d]."""
    for_q, for_k = angles if isinstance(angles, tuple) else (angles, angles)
    apply = transformer.apply_rotary_pos_emb
    if apply is not rotary.apply_rotary_pos_emb:
        return apply(q.flatten(2, 3), for_q), apply(k.flatten(2, 3), for_k)
    cos, sin = rotary.tables_for(q, for_q)  # the fork's cache would give K the same ones
    q, k = mk.rotary_embedding_qk(q, k, cos.unsqueeze(1), sin.unsqueeze(1))
    return q.flatten(2, 3), k.flatten(2, 3)


def _core_attention(attention: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    if attention.use_flash_attn:
        with torch_attention.dropout_seed(attention):
            return attention.core_attention_flash.attend(q, k, v).flatten(2)
    if sdpa.SDPA.name not in patching.record.applied:
        q, k, v = torch_attention.for_stored_scores(q, k, v)
    if attention.checkpoint_core_attention:
        return attention._checkpointed_attention_forward(q, k, v, mask)
    return attention.core_attention(q, k, v, mask)


def _plan(transformer: ModuleType) -> list[Edit]:
    if not hasattr(transformer, "CoreAttention"):  # BigScience's splits in one piece already
        return []
    methods = ("forward", "split_tensor", "repeat_kv")
    patching.expect_known(transformer, *(f"ParallelAttention.{name}" for name in methods))
    thirds = slices_in_thirds(transformer)

    def forward(
        original: Callable[..., Any],
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        encoder_output: Tensor | None = None,
        inference_params: Any = None,
        rotary_pos_emb: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        if inference_params or not _is_plain(self):
            rest = encoder_output, inference_params, rotary_pos_emb
            return original(self, hidden_states, attention_mask, *rest)
        q, k, v = _split(self, self.query_key_value(hidden_states)[0], thirds)
        if rotary_pos_emb is None:
            q, k = q.flatten(2, 3), k.flatten(2, 3)
        else:
            q, k = _rotate(transformer, q, k, rotary_pos_emb)
        return self.dense(_core_attention(self, q, k, v.flatten(2, 3), attention_mask))

    return [patching.wrap(transformer.ParallelAttention, "forward", forward)]


def _is_plain(attention: Any) -> bool:
    if attention.enable_ds_sequence_parallel or attention.attention_type.name != "self_attn":
        return False
    return not attention.use_flash_attn or flash.is_stand_in(attention.core_attention_flash)


def _obstacle(run: Run) -> str | None:
    return run.fpdt or run.ulysses or flash.forks_own(run)


QKV = Fusion(
    "qkv",
    {"megatron.model.transformer": _plan},
    wanted=lambda run: hasattr(run.args, "num_key_value_heads"),  # BigScience's has no use for it
    obstacle=_obstacle,
)
