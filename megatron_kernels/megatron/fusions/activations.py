"""The MLP's bias and activation in one kernel."""

import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Mismatch, Patch

_ACTIVATION_THEN_PROJECTION = re.compile(
    r"self\.activation_func\([\w+]+\)output,output_bias=self\.dense_4h_to_h\(\w+\)returnoutput,"
)


def _plan_bias_gelu(module: ModuleType) -> list[Edit]:
    patching.expect(module, "torch.tanh(", "0.044715")
    patching.expect_parameters(module.GeLUFunction.forward, "ctx, input, bias")
    return [patching.replace(module, "bias_gelu_impl", mk.bias_gelu)]


def _plan_swiglu(transformer: ModuleType) -> list[Edit]:
    mlp = transformer.ParallelMLP
    patching.expect_parameters(mlp.forward, "self, hidden_states")
    patching.expect(mlp.forward, "intermediate_parallel + bias_parallel")
    listed = getattr(transformer, "GLU_ACTIVATIONS", {}).get("swiglu")
    if listed is not None:
        glu = sys.modules["megatron.model.glu_activations"]
        patching.expect(glu, "x1, x2 = x.chunk(2,", "return x1 * self.activation_fn(x2)")
        gate = "second"
    elif patching.contains(mlp, "def swiglu("):
        patching.expect(mlp, "return F.silu(x[0]) * x[1]")
        gate = "first"
    else:
        return []
    if not _ACTIVATION_THEN_PROJECTION.search(patching.source_of(mlp.forward)):
        raise Mismatch("in ParallelMLP, the projection does not directly follow the activation")

    def forward(original: Callable[..., Any], self: Any, hidden_states: Tensor) -> Any:
        activation = self.activation_func
        is_swiglu = activation is listed or getattr(activation, "__name__", "") == "swiglu"
        if not is_swiglu or getattr(self, "ds_sequence_parallel_fpdt", False):
            return original(self, hidden_states)
        return self.dense_4h_to_h(mk.swiglu(*self.dense_h_to_4h(hidden_states), gate=gate))

    return [patching.wrap(mlp, "forward", forward)]


PATCHES = (
    Patch("bias-gelu", "megatron.model.fused_bias_gelu", _plan_bias_gelu),
    Patch("swiglu", "megatron.model.transformer", _plan_swiglu),
)
