"""Two crashes in deepspeedai's attention, for the calls that the `qkv` fusion leaves to it."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch

_TRANSFORMER = "megatron.model.transformer"


def slices_in_thirds(transformer: ModuleType) -> bool:
    """Whether Q, K and V are the thirds of one projection, whatever the number of K heads."""
    return patching.contains(transformer.ParallelAttention, "mixed_x_layer.shape[-1] // 3")


def _heads_mergeable(x: Tensor) -> Tensor:
    """[s, b, heads, d] whose middle axes can be viewed as one; a copy only if it must be."""
    return x.flatten(1, 2).view(x.shape)


def _plan_strided(transformer: ModuleType) -> list[Edit]:
    if not hasattr(transformer, "CoreAttention") or not slices_in_thirds(transformer):
        return []
    parameters = "self, query_layer, key_layer, value_layer, attention_mask"
    patching.expect_parameters(transformer.CoreAttention.forward, parameters)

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


def _grouped_forward(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not self.use_gqa or not hasattr(self, "query_key_value"):
        return original(self, *args, **kwargs)
    sizes = self.num_key_value_groups, self.hidden_size_per_attention_head
    with (
        self.query_key_value.register_forward_hook(partial(_expand_groups, *sizes)),
        patching.swapped(vars(self), use_gqa=False),  # K and V now arrive repeated
    ):
        return original(self, *args, **kwargs)


def _plan_groups(transformer: ModuleType) -> list[Edit]:
    if not slices_in_thirds(transformer):
        return []
    patching.expect_known(transformer, "ParallelAttention.forward")
    return [patching.wrap(transformer.ParallelAttention, "forward", _grouped_forward)]


PATCHES = (
    Patch("strided-attention", _TRANSFORMER, _plan_strided),
    Patch("grouped-query", _TRANSFORMER, _plan_groups),
)
