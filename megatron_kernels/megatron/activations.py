"""The MLP's bias and activation in one kernel."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch


def _plan_bias_gelu(module: ModuleType) -> list[Edit]:
    patching.expect(module, "torch.tanh(", "0.044715")
    patching.expect_parameters(module.GeLUFunction.forward, "ctx, input, bias")
    return [patching.replace(module, "bias_gelu_impl", mk.bias_gelu)]


def _swiglu_mlp(original: Callable[..., Any], mlp: Any, hidden_states: Tensor) -> Any:
    swiglu = getattr(mlp.activation_func, "__name__", "") == "swiglu"
    if not swiglu or getattr(mlp, "ds_sequence_parallel_fpdt", False):
        return original(mlp, hidden_states)
    return mlp.dense_4h_to_h(mk.swiglu(*mlp.dense_h_to_4h(hidden_states)))


def _plan_swiglu(transformer: ModuleType) -> list[Edit]:
    mlp = transformer.ParallelMLP
    if not patching.contains(mlp, "def swiglu("):
        return []
    patching.expect(mlp, "return F.silu(x[0]) * x[1]")
    patching.expect_parameters(mlp.forward, "self, hidden_states")
    patching.expect(
        mlp.forward,
        "self.dense_h_to_4h(hidden_states)",
        "self.activation_func(intermediate_parallel) output, output_bias = self.dense_4h_to_h(",
    )
    return [patching.wrap(mlp, "forward", _swiglu_mlp)]


PATCHES = (
    Patch("bias-gelu", "megatron.model.fused_bias_gelu", _plan_bias_gelu),
    Patch("swiglu", "megatron.model.transformer", _plan_swiglu),
)
