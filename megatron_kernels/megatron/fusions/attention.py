"""deepspeedai's attention: two repairs, and the optional route to torch's fused attention."""

import contextlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import masks
from megatron_kernels.megatron.fusions.softmax import is_causal
from megatron_kernels.megatron.patching import Edit, Mismatch, Patch

_CORE_PARAMETERS = "self, query_layer, key_layer, value_layer, attention_mask"


def _slices_in_thirds(transformer: ModuleType) -> bool:
    """Whether Q, K and V are the thirds of one projection, whatever the number of K heads."""
    return patching.contains(transformer.ParallelAttention, "mixed_x_layer.shape[-1] // 3")


def _heads_mergeable(x: Tensor) -> Tensor:
    """[s, b, heads, d] whose middle axes can be viewed as one; a copy only if it must be."""
    return x.flatten(1, 2).view(x.shape)


def _plan_strided(transformer: ModuleType) -> list[Edit]:
    if not hasattr(transformer, "CoreAttention") or not _slices_in_thirds(transformer):
        return []
    patching.expect_parameters(transformer.CoreAttention.forward, _CORE_PARAMETERS)

    def forward(
        original: Callable[..., Tensor], self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor
    ) -> Tensor:
        return original(self, *map(_heads_mergeable, (q, k, v)), mask)

    return [patching.wrap(transformer.CoreAttention, "forward", forward)]


def _expand_groups(
    groups: int, head_size: int, linear: Any, inputs: Any, outputs: tuple[Tensor, Any]
) -> tuple[Tensor, Any]:
    """Reorders [Q of a group, its K, its V] for each group into [all Q, a K for each, a V]."""
    mixed, bias = outputs
    q, k, v = mixed.unflatten(-1, (-1, groups + 2, head_size)).split([groups, 1, 1], dim=-2)
    return torch.stack([q, k.expand_as(q), v.expand_as(q)], dim=2).flatten(2), bias


def _repair_groups(attention: Any) -> None:
    if attention.use_gqa and hasattr(attention, "query_key_value"):
        sizes = attention.num_key_value_groups, attention.hidden_size_per_attention_head
        attention.query_key_value.register_forward_hook(partial(_expand_groups, *sizes))
        attention.use_gqa = False  # K and V now arrive repeated


def _plan_groups(transformer: ModuleType) -> list[Edit]:
    if not _slices_in_thirds(transformer):
        return []
    attention = transformer.ParallelAttention
    patching.expect(attention, "if self.use_gqa:", "[self.num_key_value_groups, 1, 1]")
    return [patching.after_init(attention, _repair_groups)]


def _plan_sdpa(transformer: ModuleType) -> list[Edit]:
    if not hasattr(transformer, "CoreAttention"):
        raise Mismatch(
            "this fork computes attention inside ParallelAttention.forward, "
            "and has no CoreAttention to replace"
        )
    core = transformer.CoreAttention
    patching.expect_parameters(core.forward, _CORE_PARAMETERS)
    patching.expect(
        core.forward, "beta=0.0, alpha=(1.0/self.norm_factor)", "if not self.sequence_parallel:"
    )
    tensor_parallel = transformer.tensor_parallel

    def forward(
        original: Callable[..., Tensor], self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any
    ) -> Tensor:
        if not is_causal(self.attn_mask_type):
            patching.warn(
                "sdpa is not used in layers with a padding mask: it can hide a whole row, "
                "for which some versions of torch give NaN"
            )
            return original(self, q, k, v, mask)
        dropout_p = self.attention_dropout.p if self.training else 0.0
        forks_seed = dropout_p and not self.sequence_parallel
        tracker = tensor_parallel.get_cuda_rng_tracker()
        with tracker.fork() if forks_seed else contextlib.nullcontext():
            scale = (self.scale_mask_softmax.scale or 1.0) / self.norm_factor
            return _causal_sdpa(q, k, v, mask, scale, dropout_p)

    return [patching.wrap(core, "forward", forward)]


def _causal_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout_p: float
) -> Tensor:
    """[s, b, heads, d] to [s, b, heads * d]."""
    sq, sk = len(q), len(k)
    mask = masks.simplify(mask, sq, sk).mask
    if mask is None and sq != sk:  # torch aligns its causal mask top-left, and decoding needs ours
        mask = torch.ones(sq, sk, dtype=torch.bool, device=q.device).triu_(sk - sq + 1)
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    visible = None if mask is None else mask.logical_not()
    context = F.scaled_dot_product_attention(
        q, k, v, visible, dropout_p, is_causal=mask is None, scale=scale
    )
    return context.permute(2, 0, 1, 3).contiguous().flatten(2)


# sdpa comes last and so wraps the others: it takes strided tensors as they are.
PATCHES = (
    Patch("strided-attention", "megatron.model.transformer", _plan_strided),
    Patch("grouped-query", "megatron.model.transformer", _plan_groups),
    Patch("sdpa", "megatron.model.transformer", _plan_sdpa),
)
