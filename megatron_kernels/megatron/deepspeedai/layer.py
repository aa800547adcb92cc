"""ParallelTransformerLayer and its ParallelMLP."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.deepspeedai import linear
from megatron_kernels.megatron.fused.elementwise import with_row_bias
from megatron_kernels.megatron.legacy import layer
from megatron_kernels.megatron.legacy.layer import NAME, TRANSFORMER
from megatron_kernels.megatron.patching import Function, Fusion, Plan, Session, originals, plain

_SWIGLU = "ParallelMLP.__init__.swiglu"


def _forward(
    session: Session,
    theirs: Function,
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    encoder_output: Tensor | None = None,
    enc_dec_attn_mask: Tensor | None = None,
    retriever_input: Tensor | None = None,
    retriever_output: Tensor | None = None,
    retriever_attn_mask: Tensor | None = None,
    inference_params: Any = None,
    rotary_pos_emb: Any = None,
    aggregated_moe_loss: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    options = {"inference_params": inference_params, "rotary_pos_emb": rotary_pos_emb}
    if layer.is_fused(session, self) and _is_usual(session, self, aggregated_moe_loss):
        output = layer.block(
            session,
            self,
            hidden_states,
            lambda x: self.self_attention(x, attention_mask, **options),
            partial(_mlp_with_bias_apart, session, self.mlp),
        )
        return output, output.new_zeros(())  # the experts' loss
    if aggregated_moe_loss is not None:  # older versions lack it
        options["aggregated_moe_loss"] = aggregated_moe_loss
    cross = encoder_output, enc_dec_attn_mask, retriever_input, retriever_output
    return theirs(self, hidden_states, attention_mask, *cross, retriever_attn_mask, **options)


def _is_usual(session: Session, self: Any, experts_loss: Tensor | None) -> bool:
    if self.num_experts > 1 or experts_loss is not None:
        return session.decline(NAME, "a layer has experts")
    if self.drop_path is not None:
        return session.decline(NAME, "a layer has drop path")
    if "ds_sequence_parallel_fpdt" not in self.__dict__:
        return True
    if self.ds_sequence_parallel_fpdt:
        return session.decline(NAME, "--ds-sequence-parallel-fpdt")
    # A fork with FPDT first tries its attention with one more keyword, and a hook sees that.
    return plain.is_plain(session, self.self_attention, NAME, "ParallelAttention")


def _mlp_forward(session: Session, theirs: Function, self: Any, hidden_states: Tensor) -> Any:
    if self.bias_gelu_fusion or self.__dict__.get("ds_sequence_parallel_fpdt"):
        return theirs(self, hidden_states)
    return self.dense_4h_to_h(_activations(session, self, hidden_states))


def _mlp_with_bias_apart(session: Session, mlp: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns the MLP's output and any bias still to be added, which the layer's sum then takes.

    The fork's MLP adds its last bias itself, in a pass of its own.
    """
    if (
        getattr(mlp, "add_bias", False)
        and plain.is_plain(session, mlp, NAME, "ParallelMLP")
        and plain.is_plain(session, last := mlp.dense_4h_to_h, NAME, "RowParallelLinear")
        and last.input_is_parallel
        and (mlp.activation_func is F.gelu or not mlp.bias_gelu_fusion)  # or the fork objects
    ):
        return linear.row_product(last, _activations(session, mlp, x)), last.bias
    return mlp(x)


def _activations(session: Session, mlp: Any, x: Tensor) -> Tensor:
    transformer, function = sys.modules[TRANSFORMER], mlp.activation_func
    x, bias = mlp.dense_h_to_4h(x)
    if mlp.bias_gelu_fusion:
        return transformer.bias_gelu_impl(x, bias)
    if originals.is_inner(function, transformer, _SWIGLU) and session.holds("swiglu"):
        terms = with_row_bias(x, bias)
        return session.run("swiglu", mk.gated_activation, *terms, activation="silu", gate="first")
    return function(x if bias is None else x + bias)


def _plan_swiglu(plan: Plan, transformer: ModuleType) -> None:
    plan.expect_known(transformer, _SWIGLU, "ParallelMLP.forward")
    plan.forward(transformer.ParallelMLP, "forward", _mlp_forward)


PATCHES = (
    Fusion("swiglu", TRANSFORMER, _plan_swiglu),
    Fusion(NAME, TRANSFORMER, partial(layer.plan_forward, _forward)),
)
