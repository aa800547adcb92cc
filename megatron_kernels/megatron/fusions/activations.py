"""The MLP's bias and activation in one kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions.fusion import Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit

_TRANSFORMER = "megatron.model.transformer"
# BigScience's gated activations: the class of each, and its name in `mk.gated_activation`.
_GLUS = {
    "swiglu": ("SwiGLU", "silu"),
    "geglu": ("GEGLU", "gelu"),
    "reglu": ("ReGLU", "relu"),
    "liglu": ("LiGLU", "identity"),
}
_OTHER_GLUS = tuple(name for name in _GLUS if name != "swiglu")


def _glu_of(run: Run) -> str | None:
    return "swiglu" if run.option("swiglu") else run.option("glu_activation", None)


def _plan_bias_gelu(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, "bias_gelu", "bias_gelu_back", "GeLUFunction", "bias_gelu_impl")
    return [patching.replace(module, "bias_gelu_impl", mk.bias_gelu)]


def _gelu_obstacle(run: Run) -> str | None:
    # Only where the fork has --swiglu do the other activations take precedence over the fusion.
    others = ("openai_gelu", "onnx_safe", "squared_relu") if hasattr(run.args, "swiglu") else ()
    no_bias = None if run.option("add_bias_linear", True) else "--disable-bias-linear"
    return run.fpdt or run.given(*others) or no_bias or run.switched_off("bias_gelu_fusion")


def _warm_up_gelu(run: Run) -> Calls:
    width = run.args.ffn_hidden_size // run.ranks
    yield mk.bias_gelu(run.rows(width), run.bias(width))


def _fuse_in_mlp(transformer: ModuleType, find: Callable[[Any], str | None], gate: str) -> Edit:
    """`find` gives our name for an MLP's activation function, or None to leave that MLP."""
    patching.expect_known(transformer, "ParallelMLP.forward")

    def forward(original: Callable[..., Any], self: Any, hidden_states: Tensor) -> Any:
        activation = find(self.activation_func)
        if activation is None or vars(self).get("ds_sequence_parallel_fpdt"):
            return original(self, hidden_states)
        x, bias = self.dense_h_to_4h(hidden_states)
        return self.dense_4h_to_h(mk.gated_activation(x, bias, activation=activation, gate=gate))

    return patching.wrap(transformer.ParallelMLP, "forward", forward)


def _plan_listed(names: Sequence[str], transformer: ModuleType) -> list[Edit]:
    if not hasattr(transformer, "GLU_ACTIVATIONS"):
        return []
    from megatron.model import glu_activations

    classes = [_GLUS[name][0] for name in names]
    patching.expect_known(glu_activations, "_GLUBaseModule", *classes, *names)
    ours = {id(getattr(glu_activations, name)): _GLUS[name][1] for name in names}
    return [_fuse_in_mlp(transformer, lambda function: ours.get(id(function)), gate="second")]


def _plan_swiglu(transformer: ModuleType) -> list[Edit]:
    if not patching.contains(transformer.ParallelMLP, "def swiglu("):
        return _plan_listed(["swiglu"], transformer)
    inner = "ParallelMLP.__init__.swiglu"
    patching.expect_known(transformer, inner)

    def find(function: Any) -> str | None:
        name = getattr(function, "__qualname__", "").replace(".<locals>", "")
        return "silu" if name == inner else None

    return [_fuse_in_mlp(transformer, find, gate="first")]


def _warm_up_glu(run: Run) -> Calls:
    width, activation = 2 * run.args.ffn_hidden_size // run.ranks, _GLUS[_glu_of(run) or ""][1]
    yield mk.gated_activation(run.rows(width), run.bias(width), activation=activation)


def _glu_obstacle(run: Run) -> str | None:
    return None if _glu_of(run) in _GLUS else f"there is no kernel for {_glu_of(run)}"


def _plan_core_swiglu(module: ModuleType) -> list[Edit]:
    functions = ("BiasSwiGLUFunction.forward", "SwiGLUFunction.forward")
    patching.expect_known(module, "bias_swiglu_impl", "swiglu", "bias_swiglu", *functions)

    def swiglu(
        original: Callable[..., Tensor], input: Tensor, bias: Any, *storage: bool, **named: bool
    ) -> Tensor:
        if any(storage) or any(named.values()):
            patching.warn("swiglu is not fused where its input is stored in fp8 or on the CPU")
            return original(input, bias, *storage, **named)
        return mk.swiglu(input, bias)

    return [patching.wrap(module, "bias_swiglu_impl", swiglu)]


def _plan_core_geglu(module: ModuleType) -> list[Edit]:
    functions = ("BiasGeGLUFunction.forward", "GeGLUFunction.forward")
    patching.expect_known(module, "bias_geglu_impl", "geglu", "bias_geglu", *functions)
    geglu = partial(mk.gated_activation, activation="gelu_tanh")
    return [patching.replace(module, "bias_geglu_impl", geglu)]


BIAS_GELU = Fusion(
    "bias-gelu",
    {"megatron.model.fused_bias_gelu": _plan_bias_gelu},
    {"megatron.core.fusions.fused_bias_gelu": _plan_bias_gelu},
    wanted=lambda run: _glu_of(run) is None,
    obstacle=_gelu_obstacle,
    warm_up=_warm_up_gelu,
)
SWIGLU = Fusion(
    "swiglu",
    {_TRANSFORMER: _plan_swiglu},
    {"megatron.core.fusions.fused_bias_swiglu": _plan_core_swiglu},
    wanted=lambda run: _glu_of(run) == "swiglu",
    obstacle=lambda run: run.fpdt,
    warm_up=_warm_up_glu,
)
GLU = Fusion(
    "glu",
    {_TRANSFORMER: partial(_plan_listed, _OTHER_GLUS)},
    {"megatron.core.fusions.fused_bias_geglu": _plan_core_geglu},
    wanted=lambda run: _glu_of(run) not in (None, "swiglu"),
    obstacle=_glu_obstacle,
    warm_up=_warm_up_glu,
)
