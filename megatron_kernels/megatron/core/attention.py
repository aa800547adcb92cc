"""The forward of megatron-core's DotProductAttention, through our softmax or sdpa."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels import torch_private
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.attention import core, softmax
from megatron_kernels.megatron.patching import Edit, Patch, originals, patches, record

MODULE = "megatron.core.transformer.dot_product_attention"
NAMES = ("sdpa", "attention-dropout")


def forward(
    theirs: Callable[..., Tensor],
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attn_mask_type: Any = None,
    attention_bias: Tensor | None = None,
    packed_seq_params: Any = None,
) -> Tensor:
    is_usual = attention_bias is None and packed_seq_params is None
    if is_usual and (patch := next(filter(plain.holds, NAMES), None)):
        if why := obstacle(self):
            plain.leave(self, patch, why)
        elif core.has_plain_children(self, patch):
            watched = bool(torch_private.hooks_of(self))
            return core.attend(self, query, key, value, attention_mask, may_be_edited=watched)
    rest = attention_mask, attn_mask_type, attention_bias, packed_seq_params
    return theirs(self, query, key, value, *rest)


def obstacle(attention: Any) -> str | None:
    """Returns the feature of this layer that only core's own code computes, if it has one."""
    if attention.scale_mask_softmax.__dict__.get("window_size") is not None:
        return "it has a sliding window"
    if getattr(attention, "softmax_offset", None) is not None:
        return "its softmax has an offset"
    if attention.__dict__.get("softcap") is not None:
        return "it caps its scores"
    return "it is latent attention" if attention.config.multi_latent_attention else None


def _check_softmax(module: ModuleType) -> list[Edit]:
    softmax.expect_known_calls(module)
    return softmax.expect_known_formula(module)


def _check_attention(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, "DotProductAttention.forward")
    return _check_softmax(sys.modules[softmax.CORE_MODULE])


def check_without_patching() -> None:
    """Switches sdpa on for our specs, and checks the code that their modules skip."""
    record.enabled.add("sdpa")
    record.off -= {"sdpa"} - record.disabled
    checks = [Patch(name, MODULE, _check_attention, where="core") for name in NAMES]
    checks.append(Patch("softmax", softmax.CORE_MODULE, _check_softmax, where="core"))
    for name in (MODULE, softmax.CORE_MODULE, "megatron.core.transformer.utils"):
        originals.remember_once(sys.modules[name])
    for check in checks:
        patches.apply(check, sys.modules[check.module], needs_edits=False)


def _plan(backends: ModuleType) -> list[Edit]:
    """Replaces core's LocalSpecProvider, so that every local spec comes from our provider."""
    _check_attention(sys.modules[MODULE])
    from megatron_kernels.megatron.core.provider import SpecProvider

    return [patching.replace(backends, "LocalSpecProvider", SpecProvider)]


PATCHES = tuple(Patch(name, "megatron.core.models.backends", _plan, where="core") for name in NAMES)
