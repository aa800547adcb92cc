"""ParallelAttention, with its rotary embedding or its ALiBi."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.attention import alibi
from megatron_kernels.megatron.fused import attention, softmax
from megatron_kernels.megatron.fused.attention import DROPOUT, SDPA
from megatron_kernels.megatron.legacy.layer import SOFTMAX, TRANSFORMER
from megatron_kernels.megatron.patching import Function, Fusion, Patch, Plan, Session

_EXACT, _APPLY = "fp32-positions", "apply_rotary_pos_emb"
_ROUNDED = "it computes ALiBi exactly, and these weights were trained with ALiBi in 16 bits"


def _forward(
    session: Session,
    theirs: Function,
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
        session.holds(SDPA)
        or session.holds(DROPOUT)
        or (alibi is not None and _is_exact(session))
        or (rotates and layer_past is not None and session.holds("rope-cache"))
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
        q, k = _rotated(q, k, cos, sin, self.bf16)

    terms = q, k, v, attention_mask, None if alibi is None else _bias(session, self, alibi, q.dtype)
    options = {"factor": 1 / self.norm_factor, "seeds": sys.modules[TRANSFORMER].mpu}
    is_seen = attention.is_seen(session, self.dense)
    context = attention.attend(session, self, *terms, **options, may_be_edited=is_seen)
    output, output_bias = self.dense(context)
    return ([output, cached] if get_key_value else output), output_bias


def _is_exact(session: Session) -> bool:
    return session.conventions.get("positions") == "fp32"


def _bias(session: Session, self: Any, values: Tensor, dtype: torch.dtype) -> alibi.Bias:
    divisor = self.layer_number if self.apply_query_key_layer_scaling else 1
    if dtype != torch.float32 and not _is_exact(session):
        return alibi.Bias(values, 1 / divisor, None, _ROUNDED)
    transformer = sys.modules[TRANSFORMER]

    def build(length: int) -> Tensor:
        heads = transformer.get_args().num_attention_heads
        return transformer.ParallelTransformerLayer._build_alibi_tensor(length, heads, 1)

    # The unit is rounded so that all layers have the same one, and share a cache entry.
    slopes = alibi.slopes_of(values, build, unit=round(self.norm_factor / divisor, 9))
    if slopes is None and dtype != torch.float32:
        session.note("the layers' bias is not plain ALiBi, and is added as the script gives it")
    return alibi.Bias(values, 1 / divisor, slopes, "the layers' bias is not plain ALiBi")


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, bf16: bool) -> tuple[Tensor, Tensor]:
    """Rotates through the fork's function. With cached keys, the queries are the last ones."""
    apply = getattr(sys.modules[TRANSFORMER], f"{_APPLY}_torch" if bf16 else _APPLY)
    queries, keys = q.flatten(1, 2), k.flatten(1, 2)
    if len(q) == len(k):
        queries, keys = apply(queries, keys, cos, sin, offset=0)
    else:
        queries = apply(queries, queries, cos, sin, offset=len(k) - len(q))[0]
        keys = apply(keys, keys, cos, sin, offset=0)[0]
    return queries.view_as(q), keys.view_as(k)


def _rotate(
    session: Session, theirs: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: int = 0
) -> tuple[Tensor, Tensor]:
    if cos.requires_grad or sin.requires_grad:
        session.decline("rotary", "learned angles")
    elif session.holds("rotary"):
        tables = (table[offset : offset + len(q)] for table in (cos, sin))
        return session.run("rotary", mk.rotary_embedding_qk, q, k, *tables)
    return theirs(q, k, cos, sin, offset)


def _plan_rotary(plan: Plan, module: ModuleType) -> None:
    for name in (_APPLY, f"{_APPLY}_torch"):
        plan.expect_known(module, name, "rotate_half")
        plan.forward(module, name, _rotate)


def _plan_forward(plan: Plan, transformer: ModuleType) -> None:
    plan.expect_known(transformer, "ParallelAttention.forward")
    plan.forward(transformer.ParallelAttention, "forward", _forward)


def _plan_fused(plan: Plan, transformer: ModuleType) -> None:
    softmax.expect_known_calls(plan, sys.modules[SOFTMAX])
    _plan_forward(plan, transformer)


PATCHES = (
    Fusion("rotary", "megatron.model.positional_embeddings", _plan_rotary),
    Fusion(DROPOUT, TRANSFORMER, _plan_fused),
    Fusion(SDPA, TRANSFORMER, _plan_fused, is_vendors=True),
    Patch(_EXACT, TRANSFORMER, _plan_forward),
    Patch("rope-cache", TRANSFORMER, _plan_forward),
)
