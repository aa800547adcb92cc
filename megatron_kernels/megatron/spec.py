"""Specs for megatron-core's GPTModel with our norms, attention, activation and dropout-add.

They need neither `run` nor `install()`. docs/megatron-lm.md shows their use.
"""

import copy
import dataclasses
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.core import attention
from megatron_kernels.megatron.core.provider import Norm, SpecProvider

__all__ = ["SpecProvider", "block_spec", "layer_spec"]

_OTHER_LAYERS = (
    "num_moe_experts",
    "multi_latent_attention",
    "experimental_attention_variant",
    "qk_l2_norm",
)
_SWITCHES = ("bias_dropout_fusion", "masked_softmax_fusion")


class _Attention:
    """Builds core's SelfAttention, after checks of the config that `layer_spec` cannot see."""

    def __new__(cls, config: Any, submodules: Any, *args: Any, **kwargs: Any) -> Any:
        for name in _OTHER_LAYERS:
            if getattr(config, name, None):
                raise SettingError(
                    f"this spec is of a dense GPT layer, but the config sets {name}. Use core's "
                    "local spec, under `megatron-kernels run` or after `install()`"
                )
        if config.qk_layernorm:
            submodules = dataclasses.replace(submodules, q_layernorm=Norm, k_layernorm=Norm)
        return SelfAttention(config, submodules, *args, **kwargs)


def _layer_spec() -> ModuleSpec:
    spec, provider = copy.deepcopy(get_gpt_layer_local_spec()), SpecProvider()
    layer = spec.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm
    layer.self_attn_bda = layer.mlp_bda = provider.bias_dropout_add()
    layer.self_attention.module = _Attention
    layer.self_attention.submodules.core_attention = provider.core_attention()
    mlp = (
        layer.mlp.submodules
        if isinstance(layer.mlp, ModuleSpec)
        else layer.mlp.keywords["submodules"]
    )
    mlp.activation_func = provider.activation_func()
    return spec


def block_spec(config: Any, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Returns the spec of this pipeline stage's layers and of the norm that follows the last."""
    off = [name for name in _SWITCHES if not getattr(config, name)]
    if not (config.use_te_activation_func or config.bias_activation_fusion):
        off.append("use_te_activation_func")
    if off:
        patching.warn(f"core calls some of our kernels only if the config sets {', '.join(off)}")
    layers = get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules(layer_specs=[_layer_spec()] * layers, layer_norm=Norm)


attention.check_without_patching()
layer_spec = _layer_spec()
