"""ParallelMLP, with its bias and its activation in one kernel."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.model import linear
from megatron_kernels.megatron.model.dropout_add import with_row_bias
from megatron_kernels.megatron.patching import Edit, Patch, guards, originals, record

_TRANSFORMER, _GLUS = "megatron.model.transformer", "megatron.model.glu_activations"
_INNER_SWIGLU = "ParallelMLP.__init__.swiglu"  # deepspeedai's one gated activation
# BigScience's gated activations: the class of each, and its name in `mk.gated_activation`.
GATES = {
    "swiglu": ("SwiGLU", "silu"),
    "geglu": ("GEGLU", "gelu"),
    "reglu": ("ReGLU", "relu"),
    "liglu": ("LiGLU", "identity"),
}
_known_gates: dict[int, str] = {}  # by the id of the fork's function


def _forward(theirs: Callable[..., Any], self: Any, hidden_states: Tensor) -> Any:
    if self.bias_gelu_fusion or self.__dict__.get("ds_sequence_parallel_fpdt"):
        return theirs(self, hidden_states)
    return self.dense_4h_to_h(_activations(self, hidden_states))


def with_bias_apart(mlp: Any, x: Tensor, patch: str) -> tuple[Tensor, Tensor | None]:
    """Returns the MLP's output and any bias still to be added, which the layer's sum then takes.

    deepspeedai's MLP adds its last bias itself, in a pass of its own.
    """
    if (
        getattr(mlp, "add_bias", False)
        and plain.is_plain(mlp, patch, "ParallelMLP")
        and plain.is_plain(mlp.dense_4h_to_h, patch, "RowParallelLinear")
        and mlp.dense_4h_to_h.input_is_parallel
        and (mlp.activation_func is F.gelu or not mlp.bias_gelu_fusion)  # or the fork objects
    ):
        return linear.row_product(mlp.dense_4h_to_h, _activations(mlp, x)), mlp.dense_4h_to_h.bias
    return mlp(x)


def _activations(mlp: Any, x: Tensor) -> Tensor:
    transformer, function = sys.modules[_TRANSFORMER], mlp.activation_func
    x, bias = mlp.dense_h_to_4h(x)
    if mlp.bias_gelu_fusion:
        return transformer.bias_gelu_impl(x, bias)
    if originals.is_inner(function, transformer, _INNER_SWIGLU) and plain.holds("swiglu"):
        return mk.gated_activation(*with_row_bias(x, bias), activation="silu", gate="first")
    if (name := _known_gates.get(id(function))) and plain.holds(_patch_of(name)):
        terms = with_row_bias(x, bias)
        return mk.gated_activation(*terms, activation=GATES[name][1], gate="second")
    return function(x if bias is None else x + bias)


def _patch_of(gate: str) -> str:
    return "swiglu" if gate == "swiglu" else "glu"


def _gate_mismatch(name: str) -> guards.Mismatch | None:
    """Returns why the fork's code for this gated activation is not known, or None.

    Each is checked alone, so that one which a fork lacks or has edited leaves the others on.
    """
    code = "_GLUBaseModule", GATES[name][0], name
    return guards.mismatch(_GLUS, *code, trusted=_patch_of(name) in record.trusted)


def gate_obstacle(job: Job) -> str | None:
    if job.glu not in GATES:
        return f"there is no kernel for {job.glu}"
    found = None if job.option("swiglu") else _gate_mismatch(job.glu)
    return str(found) if found else None


def _plan_gates(patch: str, transformer: ModuleType) -> list[Edit]:
    if _GLUS in sys.modules:
        for name in GATES:
            if _patch_of(name) == patch and not _gate_mismatch(name):
                _known_gates[id(getattr(sys.modules[_GLUS], name))] = name
    elif patch == "swiglu":
        patching.expect_known(transformer, _INNER_SWIGLU)
    else:
        return []
    patching.expect_known(transformer, "ParallelMLP.forward")
    return [patching.wrap(transformer.ParallelMLP, "forward", _forward)]


def plan_bias_gelu(module: ModuleType) -> list[Edit]:
    def bias_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
        return mk.bias_gelu(*with_row_bias(x, bias))

    patching.expect_known(module, "bias_gelu", "bias_gelu_back", "GeLUFunction", "bias_gelu_impl")
    return [plain.substitute("bias-gelu", module, "bias_gelu_impl", bias_gelu)]


PATCHES = (
    Patch("bias-gelu", "megatron.model.fused_bias_gelu", plan_bias_gelu),
    *(Patch(name, _TRANSFORMER, partial(_plan_gates, name)) for name in ("swiglu", "glu")),
)
