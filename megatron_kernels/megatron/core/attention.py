"""The forward of megatron-core's DotProductAttention, through our softmax or sdpa."""

import sys
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_kernels import torch_private
from megatron_kernels.attention.documents import DocumentMask, Documents
from megatron_kernels.megatron.environment import transformer_engine
from megatron_kernels.megatron.fused import attention, softmax
from megatron_kernels.megatron.fused.attention import DROPOUT, SDPA
from megatron_kernels.megatron.patching import Function, Fusion, Job, Plan, Session

MODULE = "megatron.core.transformer.dot_product_attention"
SOFTMAX, MASKS = "megatron.core.fusions.fused_softmax", "megatron.core.transformer.utils"


def forward(
    session: Session,
    theirs: Function,
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attn_mask_type: Any = None,
    attention_bias: Tensor | None = None,
    packed_seq_params: Any = None,
) -> Tensor:
    terms = query, key, value, attention_mask
    if attention_bias is None and (patch := next(filter(session.holds, (SDPA, DROPOUT)), None)):
        if why := _obstacle(self, packed_seq_params):
            session.decline(patch, why)
        elif attention.has_plain_children(session, self, patch):
            seeds = None if self.config.sequence_parallel else sys.modules[MODULE].tensor_parallel
            is_seen = bool(torch_private.hooks_of(self)) or _is_wrapped(session, self)
            options = {"factor": self.softmax_scale, "seeds": seeds, "may_be_edited": is_seen}
            if packed_seq_params is None:
                return attention.attend(session, self, *terms, **options)
            row = _one_row(*terms, packed_seq_params)
            return attention.attend(session, self, *row, **options)[:, 0]
    return theirs(self, *terms, attn_mask_type, attention_bias, packed_seq_params)


def _one_row(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, packed: Any) -> tuple[Any, ...]:
    """Returns packed sequences, which are [tokens, heads, features], as a row of documents.

    Padding counts as part of the sequence before it, whose tokens come earlier and cannot see it.
    """
    padded, tokens = getattr(packed, "cu_seqlens_q_padded", None), len(q)
    bounds = F.pad((packed.cu_seqlens_q if padded is None else padded).int(), (0, 1), value=tokens)
    documents = DocumentMask(Documents(bounds, tokens, 1, tokens))
    return q[:, None], k[:, None], v[:, None], documents if mask is None else documents | mask


def _is_wrapped(session: Session, self: Any) -> bool:
    ours = session.originals.attribute(type(self), "forward")
    return getattr(self.forward, "__func__", None) is not ours


def _obstacle(self: Any, packed: Any) -> str | None:
    """Returns the feature of this call that is left to core's own code, if it has one."""
    is_self_attention = self.attention_type == "self" and softmax.is_causal(self)
    if packed is not None and not (packed.qkv_format == "thd" and is_self_attention):
        return "the sequences are packed, but not for causal self-attention"
    if getattr(self, "softmax_offset", None) is not None:
        return "a layer's softmax has an offset"
    if self.__dict__.get("softcap") is not None:
        return "a layer caps its scores"
    return "it is latent attention" if self.config.multi_latent_attention else None


def expect_known_attention(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, "DotProductAttention.forward")
    softmax.expect_known_calls(plan, sys.modules[SOFTMAX])
    softmax.expect_known_formula(MASKS, plan, sys.modules[SOFTMAX])


def _plan(plan: Plan, module: ModuleType) -> None:
    expect_known_attention(plan, module)
    plan.forward(module.DotProductAttention, "forward", forward)


def _other_attention(job: Job) -> str | None:
    found = (getattr(module, "core_attention", None) for module in job.modules)
    others = [each for each in found if each is not None and type(each).__module__ != MODULE]
    if any(map(transformer_engine.is_its, others)):
        return f"the attention is {transformer_engine.NAME}'s"
    return f"the attention is the spec's own {type(others[0]).__name__}" if others else None


PATCHES = (
    *softmax.fusions(SOFTMAX, MASKS),
    Fusion(DROPOUT, MODULE, _plan),
    Fusion(SDPA, MODULE, _plan, _other_attention, is_vendors=True, insists=True),
)
