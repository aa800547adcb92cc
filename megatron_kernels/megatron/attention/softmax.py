"""Megatron's FusedScaleMaskSoftmax on our kernel, at any shape."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.attention import masks
from megatron_kernels.megatron.patching import Edit, Patch, originals

CLASS = "FusedScaleMaskSoftmax"
MODULE, CORE_MODULE = "megatron.model.fused_softmax", "megatron.core.fusions.fused_softmax"
# For each, where its masks are built and applied.
_UTILITIES = {MODULE: "megatron.model.utils", CORE_MODULE: "megatron.core.transformer.utils"}


def probabilities(softmax: Any, scores: Tensor, mask: Tensor | None, rate: float = 0.0) -> Tensor:
    """Returns what the fork's `softmax` module gives, followed by dropout at this rate."""
    mask, causal = masks.crop(mask, *scores.shape[-2:]), False
    if masks.is_causal(softmax.attn_mask_type):
        mask, causal = masks.simplify(mask, *scores.shape[-2:])
    scale = 1.0 if softmax.scale is None else softmax.scale
    return mk.scaled_masked_softmax(scores, mask, scale, causal=causal, dropout_p=rate)


def is_fused(softmax: Any, mask: Tensor | None, *sizes: int) -> bool:
    """Returns whether our kernel may compute this softmax module's result for this mask.

    If not, the fork runs its torch code, which obeys any edit to the masks.
    """
    if not softmax.scaled_masked_softmax_fusion or not plain.holds("softmax"):
        return False
    if softmax.__dict__.get("window_size") is not None:
        patching.warn("softmax is not fused in layers with a sliding window")
        return False
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        patching.warn(f"softmax is not fused for a {mask.dtype} mask; pass a bool one")
        return False
    return plain.is_stock(softmax, "softmax", CLASS) and has_known_mask(softmax, "softmax")


def has_known_mask(softmax: Any, patch: str) -> bool:
    utilities = _UTILITIES[MODULE if type(softmax).__module__ == MODULE else CORE_MODULE]
    known = originals.is_original(softmax.mask_func, utilities, "attention_mask_func")
    return known or plain.leave(softmax, patch, "its mask_func is not the fork's")


def expect_known_calls(module: ModuleType) -> None:
    patching.expect_known(module, f"{CLASS}.forward", f"{CLASS}.forward_fused_softmax")


def expect_known_formula(module: ModuleType) -> list[Edit]:
    """Checks the torch code that says what the fork means by a mask, a scale and a softmax."""
    utilities = _UTILITIES[module.__name__]
    patching.expect_known(module, f"{CLASS}.forward_torch_softmax")
    patching.expect_known(utilities, "attention_mask_func")
    if hasattr(getattr(module, CLASS), "get_causal_mask"):
        patching.expect_known(module, f"{CLASS}.get_causal_mask")
    if hasattr(module, "get_default_causal_mask"):
        patching.expect_known(utilities, "get_default_causal_mask")
        patching.watch(module.__name__, "get_default_causal_mask")
    return []


def _plan(module: ModuleType) -> list[Edit]:
    softmax = getattr(module, CLASS)
    expect_known_calls(module)
    return [
        Edit(softmax, "is_kernel_available", is_fused),
        Edit(softmax, "forward_fused_softmax", probabilities),
    ]


# Two patches, so that `is_fused` is there to turn the fork's kernel off if the formula is edited.
PATCHES = tuple(
    Patch("softmax", module, plan, where="forks" if module == MODULE else "anywhere")
    for module in _UTILITIES
    for plan in (_plan, expect_known_formula)
)
