"""ParallelTransformerLayer. Its first residual sum shares a kernel with the norm that follows."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import forks, patching, plain
from megatron_kernels.megatron.model import dropout_add, mlp, norms
from megatron_kernels.megatron.model.dropout_add import with_row_bias
from megatron_kernels.megatron.patching import Edit, Patch

_NAME = "dropout-add-norm"


def _block(layer: Any, x: Tensor, attend: Callable[[Tensor], tuple[Tensor, Any]]) -> Tensor:
    """Computes attention and then the MLP, each after a norm and added to the residual stream."""
    rate, training = layer.hidden_dropout, layer.training
    adds_to_normed = layer.apply_residual_connection_post_layernorm

    normed = layer.input_layernorm(x)
    terms = *with_row_bias(*attend(normed)), normed if adds_to_normed else x, rate, training
    norm = layer.post_attention_layernorm
    if norms.is_fused(norm) and plain.is_plain(norm, _NAME, *norms.CLASSES):
        normed, x = norms.of_sum(norm, *terms)
    else:
        x = mk.bias_dropout_add(*terms)
        normed = norm(x)

    branch = with_row_bias(*mlp.with_bias_apart(layer.mlp, normed, _NAME))
    return mk.bias_dropout_add(*branch, normed if adds_to_normed else x, rate, training)


def _deepspeedai(
    theirs: Callable[..., Any],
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
    is_usual = self.num_experts == 1 and self.drop_path is None and aggregated_moe_loss is None
    if is_usual and _is_fused(self) and _has_plain_attention(self):
        output = _block(
            self, hidden_states, lambda x: self.self_attention(x, attention_mask, **options)
        )
        return output, output.new_zeros(())  # the experts' loss
    if aggregated_moe_loss is not None:  # older versions lack it
        options["aggregated_moe_loss"] = aggregated_moe_loss
    cross = encoder_output, enc_dec_attn_mask, retriever_input, retriever_output
    return theirs(self, hidden_states, attention_mask, *cross, retriever_attn_mask, **options)


def _bigscience(
    theirs: Callable[..., Any],
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    encoder_output: Tensor | None = None,
    enc_dec_attn_mask: Tensor | None = None,
    layer_past: Any = None,
    get_key_value: bool = False,
) -> Any:
    if get_key_value or not _is_fused(self):
        rest = encoder_output, enc_dec_attn_mask, layer_past, get_key_value
        return theirs(self, hidden_states, attention_mask, *rest)
    options = {"layer_past": layer_past, "get_key_value": False, "alibi": self.alibi}
    return _block(self, hidden_states, lambda x: self.self_attention(x, attention_mask, **options))


def _is_fused(layer: Any) -> bool:
    is_usual = layer.bias_dropout_fusion and layer.layer_type.name == "encoder"
    return is_usual and plain.holds(_NAME) and plain.holds("dropout-add")


def _has_plain_attention(layer: Any) -> bool:
    """Returns whether we may call the layer's attention directly, as a fork without FPDT does.

    A fork with FPDT first tries its attention with one more keyword, and a hook sees that.
    """
    if "ds_sequence_parallel_fpdt" not in layer.__dict__:
        return True
    return not layer.ds_sequence_parallel_fpdt and plain.is_plain(
        layer.self_attention, _NAME, "ParallelAttention"
    )


def _plan(transformer: ModuleType) -> list[Edit]:
    if "dropout-add" not in patching.record.applied:
        return []
    patching.expect_known(transformer, "ParallelTransformerLayer.forward")
    patching.watch(transformer.__name__, dropout_add.TRAINING, dropout_add.INFERENCE)
    forward = _bigscience if forks.is_bigscience() else _deepspeedai
    return [patching.wrap(transformer.ParallelTransformerLayer, "forward", forward)]


PATCHES = (Patch(_NAME, "megatron.model.transformer", _plan),)
