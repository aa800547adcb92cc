"""The split of Q, K and V, their norms and rotary embedding in core's attention, in one launch.

Core's own forward still runs. It is given heads that are rotated already, and no angles.
"""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.core import norms, rotary
from megatron_kernels.megatron.environment import transformer_engine
from megatron_kernels.megatron.patching import Fusion, Plan, Session, plain, variant

NAME = "qk-norm"
_MODULE = "megatron.core.transformer.attention"
_NEEDS_CORES_CODE = (
    "attention_output_gate",
    "rotary_interleaved",
    "multi_latent_attention",
    "fused_single_qkv_rope",
    "flash_decode",
    "test_mode",
)


def _attend(session: Session, theirs: Any, self: Any, *args: Any, **given: Any) -> Any:
    if not _may_fuse(session, self, given):
        return theirs(self, *args, **given)
    angles, q_norm, k_norm = given.pop("rotary_pos_emb"), self.q_layernorm, self.k_layernorm

    def heads(hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        qkv, sizes = self.get_query_key_value_tensors(hidden_states, split_qkv=False)
        plain.wait_for_parameters(q_norm)
        plain.wait_for_parameters(k_norm)
        terms = *rotary.tables(angles, _yarn_factor(self)), q_norm.weight, k_norm.weight, q_norm.eps
        # Core's own values are a view too.
        options = {"zero_centered": q_norm.zero_centered, "copy_values": False}
        return session.run(NAME, mk.split_qkv, qkv, sizes[0] // sizes[1], *terms, **options)

    return theirs(variant(self, get_query_key_value_tensors=heads), *args, **given)


def _yarn_factor(self: Any) -> float:
    if "_yarn_concentration_factor" in vars(self):  # from core 0.19 on
        return self._yarn_concentration_factor
    return sys.modules[_MODULE]._yarn_get_concentration_factor_from_config(self.config)


def _may_fuse(session: Session, self: Any, given: dict[str, Any]) -> bool:
    config = self.config
    if not config.qk_layernorm or given.get("rotary_pos_emb") is None or not session.holds(NAME):
        return False
    if config.no_rope_freq and config.no_rope_freq[self.layer_number - 1]:
        return False
    if not plain.is_stock(session, self, NAME, "SelfAttention"):
        return False
    if why := _obstacle(self, given):
        return session.decline(NAME, why)
    q_norm, k_norm = self.q_layernorm, self.k_layernorm
    if not all(plain.is_plain(session, norm, NAME, "RMSNorm") for norm in (q_norm, k_norm)):
        return False
    is_alike = (q_norm.eps, q_norm.zero_centered) == (k_norm.eps, k_norm.zero_centered)
    return is_alike or session.decline(NAME, "the norms of Q and K have different options")


def _obstacle(self: Any, given: dict[str, Any]) -> str | None:
    config, angles = self.config, given["rotary_pos_emb"]
    if config.apply_rope_fusion or transformer_engine.is_its(self.q_layernorm):
        return f"{transformer_engine.NAME} has the norms or the rotation"
    if option := next((name for name in _NEEDS_CORES_CODE if getattr(config, name, None)), None):
        return f"--{option.replace('_', '-')}"
    if (
        config.context_parallel_size > 1
        or config.num_query_groups < config.tensor_model_parallel_size
    ):
        return "ranks share a sequence or a group of queries"
    if any(map(given.get, ("packed_seq_params", "inference_context", "inference_params"))):
        return "the sequences are packed, or text is being generated"
    if not isinstance(angles, Tensor) or angles.dim() != 4 or angles.requires_grad:
        return "the angles are learned, or not shared by Q and K"
    return None


def _plan(plan: Plan, module: ModuleType) -> None:
    forward, helpers = "forward", ["_adjust_key_value_for_inference"]
    if hasattr(module.Attention, "forward_pre_attn_and_core_attn"):  # core 0.21's first half of it
        forward = "forward_pre_attn_and_core_attn"
        helpers.append("_get_core_attention_extra_kwargs")
    methods = (f"Attention.{name}" for name in (forward, *helpers))
    plan.expect_known_if_called(module, *methods, "SelfAttention.get_query_key_value_tensors")
    plan.expect_known_if_called(rotary.MODULE, "apply_rotary_pos_emb", *rotary.FORMULA)
    plan.watch(_MODULE, "apply_rotary_pos_emb")
    plan.session.originals.vouch_for(module.SelfAttention)
    plan.session.originals.vouch_for(norms.RMSNorm)
    plan.forward(module.Attention, forward, _attend)


PATCHES = (Fusion(NAME, _MODULE, _plan),)
