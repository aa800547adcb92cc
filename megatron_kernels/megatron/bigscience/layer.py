"""ParallelTransformerLayer and its ParallelMLP."""

from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.fused.elementwise import with_row_bias
from megatron_kernels.megatron.legacy import layer
from megatron_kernels.megatron.legacy.layer import NAME, TRANSFORMER
from megatron_kernels.megatron.patching import Function, Fusion, Plan, Session, plain

_GLUS = "megatron.model.glu_activations"
# For each gated activation: the fork's class, its name in `mk.gated_activation`, and its fusion.
GATES = {
    "swiglu": ("SwiGLU", "silu", "swiglu"),
    "geglu": ("GEGLU", "gelu", "glu"),
    "reglu": ("ReGLU", "relu", "glu"),
    "liglu": ("LiGLU", "identity", "glu"),
}


def _forward(
    session: Session,
    theirs: Function,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    encoder_output: Tensor | None = None,
    enc_dec_attn_mask: Tensor | None = None,
    layer_past: Any = None,
    get_key_value: bool = False,
) -> Any:
    if get_key_value or not layer.is_fused(session, self):
        rest = encoder_output, enc_dec_attn_mask, layer_past, get_key_value
        return theirs(self, hidden_states, attention_mask, *rest)

    def attend(x: Tensor) -> Any:
        options = {"layer_past": layer_past, "get_key_value": False, "alibi": self.alibi}
        return self.self_attention(x, attention_mask, **options)

    return layer.block(session, self, hidden_states, attend, self.mlp)


def _mlp_forward(session: Session, theirs: Function, self: Any, hidden_states: Tensor) -> Any:
    for name, (cls, activation, fusion) in () if self.bias_gelu_fusion else GATES.items():
        if session.originals.has(self.activation_func, _GLUS, name) and session.holds(fusion):
            # Each is checked alone, so that one which a fork has edited leaves the others on.
            if why := plain.unknown_code(session, fusion, _GLUS, "_GLUBaseModule", cls, name):
                session.decline(fusion, why)
                break
            terms = with_row_bias(*self.dense_h_to_4h(hidden_states))
            x = session.run(
                fusion, mk.gated_activation, *terms, activation=activation, gate="second"
            )
            return self.dense_4h_to_h(x)
    return theirs(self, hidden_states)


def _plan_gates(plan: Plan, transformer: ModuleType) -> None:
    plan.expect_known(transformer, "ParallelMLP.forward")
    plan.forward(transformer.ParallelMLP, "forward", _mlp_forward)


PATCHES = (
    Fusion("swiglu", TRANSFORMER, _plan_gates),
    Fusion("glu", TRANSFORMER, _plan_gates),
    Fusion(NAME, TRANSFORMER, partial(layer.plan_forward, _forward)),
)
