"""The modules that we give megatron-core through its own extension point, BackendSpecProvider."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions import fused_bias_dropout, fused_softmax
from megatron.core.models.backends import LocalSpecProvider, WrappedTorchNorm
from megatron.core.transformer import dot_product_attention
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import plain
from megatron_kernels.megatron.attention import softmax
from megatron_kernels.megatron.core import attention, norms
from megatron_kernels.megatron.model.dropout_add import dropout_add
from megatron_kernels.megatron.patching import record

_GATES = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu"}


class FusedScaleMaskSoftmax(fused_softmax.FusedScaleMaskSoftmax):
    is_kernel_available = softmax.is_fused
    forward_fused_softmax = softmax.probabilities


class DotProductAttention(dot_product_attention.DotProductAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if type(self.scale_mask_softmax) is fused_softmax.FusedScaleMaskSoftmax:
            self.scale_mask_softmax.__class__ = FusedScaleMaskSoftmax

    @property
    def norm_factor(self) -> float:
        return 1 / self.softmax_scale

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        theirs = dot_product_attention.DotProductAttention.forward
        return attention.forward(theirs, self, *args, **kwargs)


class Norm:
    """Builds the norm that the config names."""

    def __new__(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
        return norms.build(WrappedTorchNorm, config, *args, **kwargs)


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
            is_fused = function is F.gelu and "bias-gelu" not in record.off
            return mk.bias_gelu(x, approximate="none") if is_fused else function(x)
        if config.glu_linear_offset or config.activation_func_clamp_value is not None:
            raise ValueError("a gate with an offset or a clamp needs use_te_activation_func=False")
        if function in _GATES and ("swiglu" if function is F.silu else "glu") not in record.off:
            return mk.gated_activation(x, activation=_GATES[function], gate="first")
        gate, linear = x.chunk(2, -1)
        return function(gate) * linear


def get_bias_dropout_add(training: bool, fused: bool) -> Callable[..., Tensor]:
    if fused and "dropout-add" not in record.off:
        return partial(_bias_dropout_add, training)
    return fused_bias_dropout.get_bias_dropout_add(training, fused)


def _bias_dropout_add(training: bool, x_with_bias: Any, residual: Tensor, prob: float) -> Tensor:
    x, bias = x_with_bias
    if x.dtype != residual.dtype:  # the sum's dtype then depends on core's version
        return fused_bias_dropout.get_bias_dropout_add(training, True)(x_with_bias, residual, prob)
    return dropout_add(training, x, bias, residual, prob)


class SpecProvider(LocalSpecProvider):
    """Core's local provider with our kernels. Where a checkout names its own class, that stays."""

    def layer_norm(self, *args: Any, **kwargs: Any) -> Any:
        theirs = super().layer_norm(*args, **kwargs)
        return Norm if theirs is WrappedTorchNorm else theirs

    def core_attention(self) -> type:
        theirs = super().core_attention()
        is_cores = theirs is dot_product_attention.DotProductAttention
        return DotProductAttention if is_cores else theirs

    def activation_func(self) -> type:
        return Activation

    def bias_dropout_add(self) -> Callable[[bool, bool], Callable[..., Tensor]]:
        """Returns the value for a layer's `self_attn_bda` and `mlp_bda`."""
        return get_bias_dropout_add


plain.vouch_for(FusedScaleMaskSoftmax)
