"""Specs for megatron-core's GPTModel with our norms, attention, activation and dropout-add.

They need neither `run` nor `install()`. docs/megatron-lm.md shows their use.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions import fused_bias_dropout, fused_softmax
from megatron.core.models.backends import LocalSpecProvider, WrappedTorchNorm
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import dot_product_attention
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import megatron
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.core import attention, fusions, masks, norms
from megatron_kernels.megatron.fused import softmax
from megatron_kernels.megatron.patching import Fusion, Options, Session, patches

__all__ = ["SpecProvider", "block_spec", "layer_spec"]

_GATES = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu"}
_OTHER_LAYERS = (
    "num_moe_experts",
    "multi_latent_attention",
    "experimental_attention_variant",
    "qk_l2_norm",
)
_SWITCHES = ("bias_dropout_fusion", "masked_softmax_fusion")


def _own_session() -> Session:
    """Returns a session that patches nothing, and only checks the code that our modules skip."""
    session = Session(Options())
    for name in (attention.MODULE, attention.SOFTMAX, attention.MASKS):
        session.originals.remember(sys.modules[name])
    for name in ("softmax", "attention-dropout", "sdpa"):
        check = Fusion(name, attention.MODULE, attention.expect_known_attention)
        patches.apply(session, check, dot_product_attention, needs_edits=False)
    session.applied.add("dropout-add")
    return session


# After `install()`, core's own attention and dropout-add have our forwards already.
_installed = megatron.installed()
_session = _installed or _own_session()


class FusedScaleMaskSoftmax(fused_softmax.FusedScaleMaskSoftmax):
    def is_kernel_available(self, *args: Any) -> bool:
        return softmax.is_fused(_session, self, *args)

    def forward_fused_softmax(self, *args: Any) -> Tensor:
        return softmax.probabilities(_session, self, *args)

    def forward_torch_softmax(self, *args: Any) -> Tensor:
        theirs = fused_softmax.FusedScaleMaskSoftmax.forward_torch_softmax
        return masks.within_window(theirs, self, *args)


class DotProductAttention(dot_product_attention.DotProductAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if type(self.scale_mask_softmax) is fused_softmax.FusedScaleMaskSoftmax:
            self.scale_mask_softmax.__class__ = FusedScaleMaskSoftmax

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        theirs = dot_product_attention.DotProductAttention.forward
        return attention.forward(_session, theirs, self, *args, **kwargs)


class Norm:
    """Builds the norm that the config names."""

    def __new__(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
        return norms.build(_session, WrappedTorchNorm, config, *args, **kwargs)


class Activation(torch.nn.Module):
    """The config's activation, with its gate. Core calls it under `use_te_activation_func`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def sharded_state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}

    def forward(self, x: Tensor) -> Tensor:
        config, function = self.config, self.config.activation_func
        if not config.gated_linear_unit:
            if function is F.gelu and "bias-gelu" not in _session.off:
                return _session.run("bias-gelu", mk.bias_gelu, x, approximate="none")
            return function(x)
        if config.glu_linear_offset or config.activation_func_clamp_value is not None:
            raise ValueError("a gate with an offset or a clamp needs use_te_activation_func=False")
        name = "swiglu" if function is F.silu else "glu"
        if function in _GATES and name not in _session.off:
            return _session.run(name, mk.gated_activation, x, activation=_GATES[function])
        gate, linear = x.chunk(2, -1)
        return function(gate) * linear


def get_bias_dropout_add(training: bool, fused: bool) -> Callable[..., Tensor]:
    theirs = fused_bias_dropout.get_bias_dropout_add(training, fused)
    return partial(fusions.dropout_add, training, _session, theirs) if fused else theirs


class SpecProvider(LocalSpecProvider):
    """Core's local provider with our kernels. Where a checkout names its own class, that stays."""

    def layer_norm(self, *args: Any, **kwargs: Any) -> Any:
        theirs = super().layer_norm(*args, **kwargs)
        return Norm if theirs is WrappedTorchNorm else theirs

    def core_attention(self) -> type:
        theirs = super().core_attention()
        is_unpatched = theirs is dot_product_attention.DotProductAttention and not _installed
        return DotProductAttention if is_unpatched else theirs

    def activation_func(self) -> type:
        return Activation

    def bias_dropout_add(self) -> Callable[[bool, bool], Callable[..., Tensor]]:
        """Returns the value for a layer's `self_attn_bda` and `mlp_bda`."""
        return get_bias_dropout_add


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
        _session.warn(f"core calls some of our kernels only if the config sets {', '.join(off)}")
    layers = get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules(layer_specs=[_layer_spec()] * layers, layer_norm=Norm)


_session.originals.vouch_for(FusedScaleMaskSoftmax)
_session.originals.remember(DotProductAttention)
layer_spec = _layer_spec()
