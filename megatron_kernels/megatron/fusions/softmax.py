"""Megatron's FusedScaleMaskSoftmax at any shape, and attention dropout inside it."""

import re
from types import ModuleType
from typing import Any, NamedTuple

import torch

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import masks
from megatron_kernels.megatron.patching import Edit, Mismatch, Patch

# All that may stand between the softmax and the dropout: the switch to the tensor-parallel seed.
_SOFTMAX_THEN_DROPOUT = re.compile(
    r"attention_probs=self\.scale_mask_softmax\(attention_scores,attention_mask\)"
    r"(ifnotself\.sequence_parallel:)?with\w+\.get_cuda_rng_tracker\(\)\.fork\(\):"
    r"(attention_probs=self\.attention_dropout\(attention_probs\)(else:)?){1,2}"
)


class PendingSoftmax(NamedTuple):
    """A softmax left for the dropout that follows it, where the fork has chosen the generator."""

    scores: torch.Tensor
    mask: torch.Tensor | None
    scale: float
    causal: bool

    def run(self, dropout_p: float) -> torch.Tensor:
        return mk.scaled_masked_softmax(
            self.scores, self.mask, self.scale, causal=self.causal, dropout_p=dropout_p
        )


class SoftmaxDropout(torch.nn.Dropout):
    def forward(self, input: PendingSoftmax | torch.Tensor) -> torch.Tensor:
        if isinstance(input, PendingSoftmax):
            return input.run(self.p if self.training else 0.0)
        return super().forward(input)


def is_causal(mask_type: Any) -> bool:
    return bool(mask_type.name == "causal")  # a fork has several AttnMaskType classes


def _is_kernel_available(self: Any, mask: torch.Tensor | None, *sizes: int) -> bool:
    if not self.scaled_masked_softmax_fusion:
        return False
    if getattr(self, "window_size", None) is not None:
        patching.warn("softmax is not fused in layers with a sliding window")
        return False
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        patching.warn(f"softmax is not fused for a {mask.dtype} mask; pass a bool one")
        return False
    return True


def _forward_fused(
    self: Any, input: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor | PendingSoftmax:
    causal = False
    if is_causal(self.attn_mask_type):
        mask, causal = masks.simplify(mask, *input.shape[-2:])
    pending = PendingSoftmax(input, mask, 1.0 if self.scale is None else self.scale, causal)
    return pending if getattr(self, "leaves_to_dropout", False) else pending.run(0.0)


def _plan_softmax(module: ModuleType) -> list[Edit]:
    softmax = module.FusedScaleMaskSoftmax
    patching.expect(softmax.forward, "self.is_kernel_available(", "self.forward_fused_softmax(")
    patching.expect_parameters(softmax.is_kernel_available, "self, mask, b, np, sq, sk")
    patching.expect_parameters(softmax.forward_fused_softmax, "self, input, mask")
    patching.expect(softmax, "self.scaled_masked_softmax_fusion", "self.attn_mask_type")
    return [
        Edit(softmax, "is_kernel_available", _is_kernel_available),
        Edit(softmax, "forward_fused_softmax", _forward_fused),
    ]


def _join_dropout(attention: Any) -> None:
    attention.attention_dropout = SoftmaxDropout(attention.attention_dropout.p)
    attention.scale_mask_softmax.leaves_to_dropout = True


def _plan_dropout(transformer: ModuleType) -> list[Edit]:
    if "softmax" not in patching.record.applied:
        return []
    attention = getattr(transformer, "CoreAttention", None) or transformer.ParallelAttention
    patching.expect(attention, "self.attention_dropout = torch.nn.Dropout(")
    rest, count = _SOFTMAX_THEN_DROPOUT.subn("", patching.source_of(attention.forward))
    if count != 1 or "self.scale_mask_softmax" in rest or "self.attention_dropout" in rest:
        raise Mismatch(f"in {attention.__name__}, dropout does not directly follow the softmax")
    return [patching.after_init(attention, _join_dropout)]


PATCHES = (
    Patch("softmax", "megatron.model.fused_softmax", _plan_softmax),
    Patch("softmax", "megatron.core.fusions.fused_softmax", _plan_softmax, forks_only=False),
    Patch("attention-dropout", "megatron.model.transformer", _plan_dropout),
)
