"""Fused training kernels for Megatron-LM and Megatron-DeepSpeed.

Importing this package touches no device, compiles nothing and patches nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_kernels import nn
from megatron_kernels.backends import backend_for, use_backend
from megatron_kernels.errors import BuildError, LaunchError, MegatronKernelsError, SettingError
from megatron_kernels.ops.activation import bias_gelu, gated_activation, swiglu
from megatron_kernels.ops.cross_entropy import vocab_parallel_cross_entropy
from megatron_kernels.ops.dropout_add import bias_dropout_add
from megatron_kernels.ops.dropout_add_norm import (
    bias_dropout_add_layer_norm,
    bias_dropout_add_rms_norm,
)
from megatron_kernels.ops.linear_cross_entropy import linear_cross_entropy
from megatron_kernels.ops.norm import layer_norm, rms_norm
from megatron_kernels.ops.permute import permute_tokens, unpermute_tokens
from megatron_kernels.ops.qkv import split_qkv
from megatron_kernels.ops.rotary import rotary_embedding, rotary_embedding_qk
from megatron_kernels.ops.softmax import scaled_masked_softmax
from megatron_kernels.ops.weighted_gate import weighted_gated_activation

if TYPE_CHECKING:
    from megatron_kernels import distributed
    from megatron_kernels.megatron import install

__version__ = "0.3.0"

__all__ = [
    "BuildError",
    "LaunchError",
    "MegatronKernelsError",
    "SettingError",
    "backend_for",
    "bias_dropout_add",
    "bias_dropout_add_layer_norm",
    "bias_dropout_add_rms_norm",
    "bias_gelu",
    "distributed",
    "gated_activation",
    "install",
    "layer_norm",
    "linear_cross_entropy",
    "nn",
    "permute_tokens",
    "rms_norm",
    "rotary_embedding",
    "rotary_embedding_qk",
    "scaled_masked_softmax",
    "split_qkv",
    "swiglu",
    "unpermute_tokens",
    "use_backend",
    "vocab_parallel_cross_entropy",
    "weighted_gated_activation",
]


def __getattr__(name: str) -> Any:
    """Imports the rest on first use, to keep `import megatron_kernels` quick."""
    if name == "distributed":
        return importlib.import_module(f"{__name__}.distributed")
    if name == "install":
        return importlib.import_module(f"{__name__}.megatron").install
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
