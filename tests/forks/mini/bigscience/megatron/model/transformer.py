import torch
import torch.nn.functional as F
from megatron import mpu
from megatron.enums import AttnMaskType, AttnType
from megatron.global_vars import get_args
from torch import nn

from .fused_bias_gelu import bias_gelu_impl
from .fused_layer_norm import MixedFusedLayerNorm as LayerNorm
from .fused_softmax import FusedScaleMaskSoftmax
from .glu_activations import GLU_ACTIVATIONS
from .positional_embeddings import (
    RotaryEmbedding,
    apply_rotary_pos_emb,
    apply_rotary_pos_emb_torch,
)
from .residual import Sums, add_branch, weighted_values
from .utils import attention_mask_func


class ParallelMLP(nn.Module):
    def __init__(self):
        super().__init__()
        args = get_args()
        parts = 2 if args.glu_activation else 1
        self.dense_h_to_4h = mpu.ColumnParallelLinear(
            args.hidden_size, parts * args.ffn_hidden_size, skip_bias_add=True
        )
        self.dense_4h_to_h = mpu.RowParallelLinear(
            args.ffn_hidden_size, args.hidden_size, skip_bias_add=True
        )
        self.bias_gelu_fusion = args.bias_gelu_fusion
        self.activation_func = GLU_ACTIVATIONS.get(args.glu_activation, F.gelu)

    def forward(self, hidden_states):
        x, bias = self.dense_h_to_4h(hidden_states)
        x = bias_gelu_impl(x, bias) if self.bias_gelu_fusion else self.activation_func(x + bias)
        return self.dense_4h_to_h(x)


class ParallelAttention(nn.Module):
    def __init__(self, number):
        super().__init__()
        args = get_args()
        self.attn_mask_type = AttnMaskType.prefix if args.prefix_lm else AttnMaskType.causal
        self.position_embedding_type = args.position_embedding_type
        self.layer_number, self.apply_query_key_layer_scaling = number, True
        self.hidden_size_per_attention_head = args.kv_channels
        self.norm_factor = number * args.kv_channels**0.5
        self.query_key_value = mpu.ColumnParallelLinear(args.hidden_size, 3 * args.hidden_size)
        self.attention_type, self.bf16 = AttnType.self_attn, args.bf16
        self.scale_mask_softmax = FusedScaleMaskSoftmax(
            self.attn_mask_type, attention_mask_func, number
        )
        self.attention_dropout = nn.Dropout(args.attention_dropout)
        self.dense = mpu.RowParallelLinear(args.hidden_size, args.hidden_size, skip_bias_add=True)
        self.rotary_emb = RotaryEmbedding(args.kv_channels, args.params_dtype)

    def forward(
        self, x, mask, layer_past=None, get_key_value=False, encoder_output=None, alibi=None
    ):
        mixed = self.query_key_value(x)[0]
        q, k, v = mixed.unflatten(-1, (-1, 3 * self.hidden_size_per_attention_head)).chunk(3, -1)
        if layer_past is not None:
            k, v = torch.cat([layer_past[0], k]), torch.cat([layer_past[1], v])
        if get_key_value:
            present, mask = (k, v), mask[..., len(k) - len(q) : len(k), : len(k)]
        q, k = q.flatten(1, 2), k.flatten(1, 2)
        if self.position_embedding_type.name == "rotary":
            # As in the fork, this fails with a cache.
            offset = len(layer_past[0]) if layer_past and layer_past.numel() else 0
            rotate = apply_rotary_pos_emb_torch if self.bf16 else apply_rotary_pos_emb
            q, k = rotate(q, k, *self.rotary_emb(v, seq_len=len(k) + offset), offset=offset)
        bias = q.new_zeros(()) if alibi is None else alibi[: q.shape[1], :, : len(k)]
        factors = {"beta": 1 / self.layer_number, "alpha": 1 / self.norm_factor}
        scores = torch.baddbmm(bias, q.transpose(0, 1), k.permute(1, 2, 0), **factors)
        probabilities = self.scale_mask_softmax(scores.unflatten(0, v.shape[1:3]), mask)
        with mpu.get_cuda_rng_tracker().fork():
            probabilities = self.attention_dropout(probabilities)
        output, bias = self.dense(weighted_values(probabilities, v))
        return [output, present] if get_key_value else output, bias


def bias_dropout_add(x, bias, residual, prob, training):
    return add_branch(x, bias, residual, prob, training)


def bias_dropout_add_fused_train(x, bias, residual, prob):
    return bias_dropout_add(x, bias, residual, prob, True)


def bias_dropout_add_fused_inference(x, bias, residual, prob):
    return bias_dropout_add(x, bias, residual, prob, False)


class ParallelTransformerLayer(Sums):
    def __init__(self, number):
        super().__init__(globals())
        args = get_args()
        self.input_layernorm = LayerNorm(args.hidden_size)
        self.self_attention, self.mlp = ParallelAttention(number), ParallelMLP()
        self.post_attention_layernorm = LayerNorm(args.hidden_size)
        self.alibi = None
        if args.position_embedding_type.name == "alibi":
            sizes = args.seq_length, args.num_attention_heads, args.micro_batch_size
            self.alibi = self._build_alibi_tensor(*sizes).to(args.params_dtype)

    @staticmethod
    def _build_alibi_tensor(length, heads, batch):
        slopes = torch.logspace(-0.5, -8, heads, base=2)
        slopes = slopes.chunk(get_args().tensor_model_parallel_size)[
            mpu.get_tensor_model_parallel_rank()
        ]
        return (slopes[:, None, None] * torch.arange(length)).repeat(batch, 1, 1)

    def forward(self, x, mask, encoded=None, cross_mask=None, layer_past=None, get_key_value=False):
        normed = self.input_layernorm(x)
        options = {"layer_past": layer_past, "get_key_value": get_key_value, "alibi": self.alibi}
        branch, bias = self.self_attention(normed, mask, **options)
        branch, present = branch if get_key_value else (branch, None)
        x = self.add((branch, bias), x, normed)
        normed = self.post_attention_layernorm(x)
        x = self.add(self.mlp(normed), x, normed)
        return [x, present] if get_key_value else x


class ParallelTransformerLayerPipe(ParallelTransformerLayer):
    def forward(self, inputs):
        if isinstance(inputs, tuple):
            return super().forward(*inputs), inputs[1]
        return super().forward(inputs, None)


class ParallelTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        numbers = range(1, get_args().num_layers + 1)
        self.layers = nn.ModuleList(map(ParallelTransformerLayer, numbers))
        self.final_layernorm = LayerNorm(get_args().hidden_size)

    def forward(self, x, mask, cache=None):
        for index, layer in enumerate(self.layers):
            if cache is None:
                x = layer(x, mask)
            else:
                x, cache[index] = layer(x, mask, layer_past=cache.get(index), get_key_value=True)
        return self.final_layernorm(x)
