import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.enums import AttnMaskType, AttnType
from megatron.global_vars import get_args
from megatron.model import LayerNorm, RMSNorm
from torch import nn

from .fused_bias_gelu import bias_gelu_impl
from .fused_softmax import FusedScaleMaskSoftmax
from .residual import Sums, add_branch, weighted_values
from .rotary_pos_embedding import apply_rotary_pos_emb
from .utils import attention_mask_func

flash_attn_unpadded_func = flash_attn_varlen_func = flash_attn_func = FlashAttentionBuilder = None


def make_norm():
    args = get_args()
    return (RMSNorm if args.normalization == "rmsnorm" else LayerNorm)(args.hidden_size)


class ParallelMLP(nn.Module):
    def __init__(self):
        super().__init__()
        args = get_args()
        inner = args.ffn_hidden_size
        self.add_bias, wide = args.add_bias_linear, inner * (1 + args.swiglu)
        self.dense_h_to_4h = ColumnParallelLinear(args.hidden_size, wide, skip_bias_add=True)
        self.dense_4h_to_h = RowParallelLinear(inner, args.hidden_size)

        def swiglu(x):
            gate, linear = x.chunk(2, -1)
            return F.silu(gate) * linear

        self.activation_func = F.gelu
        if args.swiglu or args.squared_relu:
            self.activation_func = swiglu if args.swiglu else lambda x: x.relu().square()
        self.bias_gelu_fusion = args.bias_gelu_fusion and self.activation_func is F.gelu

    def forward(self, hidden_states):
        x, bias = self.dense_h_to_4h(hidden_states)
        if self.bias_gelu_fusion:
            return self.dense_4h_to_h(bias_gelu_impl(x, bias))
        return self.dense_4h_to_h(self.activation_func(x if bias is None else x + bias))


class CoreAttention(nn.Module):
    def __init__(self, number, attn_mask_type):
        super().__init__()
        self.attn_mask_type, self.sequence_parallel = attn_mask_type, False
        self.norm_factor = number * get_args().kv_channels ** 0.5
        self.scale_mask_softmax = FusedScaleMaskSoftmax(attn_mask_type, attention_mask_func, number)
        self.attention_dropout = nn.Dropout(get_args().attention_dropout)

    def forward(self, query_layer, key_layer, value_layer, attention_mask):
        batch, heads = query_layer.shape[1:3]
        # As in the fork, this fails for slices of the projection.
        q, k = (x.view(len(x), batch * heads, -1) for x in (query_layer, key_layer))
        scores = torch.einsum("qnd,knd->nqk", q, k) / self.norm_factor
        probabilities = self.scale_mask_softmax(scores.unflatten(0, (batch, -1)), attention_mask)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            probabilities = self.attention_dropout(probabilities)
        return weighted_values(probabilities, value_layer)


class FlashSelfAttention(nn.Module):
    def __init__(self, causal, attention_dropout):
        raise ImportError("flash_attn is not installed")


class FlashSelfAttentionTriton(FlashSelfAttention):
    pass


class ParallelAttention(nn.Module):
    def __init__(self, number):
        super().__init__()
        args = get_args()
        heads, features = args.num_attention_heads, args.kv_channels
        self.attention_type, self.sequence_parallel = AttnType.self_attn, False
        self.attn_mask_type = AttnMaskType.padding if args.prefix_lm else AttnMaskType.causal
        self.hidden_size_per_attention_head = features
        self.num_key_value_groups = heads // args.num_key_value_heads
        self.use_gqa = self.num_key_value_groups > 1
        self.enable_ds_sequence_parallel = args.ds_sequence_parallel_size > 1
        self.checkpoint_core_attention = args.recompute_granularity == "selective"
        self.triton = args.use_flash_attn_triton
        self.use_flash_attn = args.use_flash_attn_v2 or args.use_flash_attn_builder or self.triton
        projected = features * (heads + 2 * args.num_key_value_heads)
        self.query_key_value = ColumnParallelLinear(args.hidden_size, projected)
        if self.use_flash_attn:
            assert FlashAttentionBuilder().load() and flash_attn_varlen_func
            flash = FlashSelfAttentionTriton if self.triton else FlashSelfAttention
            self.core_attention_flash = flash(causal=True, attention_dropout=args.attention_dropout)
        else:
            self.core_attention = CoreAttention(number, self.attn_mask_type)
        self.dense = RowParallelLinear(args.hidden_size, args.hidden_size, skip_bias_add=True)

    def _checkpointed_attention_forward(self, *inputs):
        tracker = tensor_parallel.get_cuda_rng_tracker()
        start = tracker.get_states()

        def run(*inputs):
            now = tracker.get_states()
            tracker.set_states(start)
            context = self.core_attention(*inputs)
            if torch.is_grad_enabled():  # this was the recomputation
                tracker.set_states(now)
            return context

        return torch.utils.checkpoint.checkpoint(run, *inputs, use_reentrant=True)

    def repeat_kv(self, x):
        return x.repeat_interleave(self.num_key_value_groups, 2)

    def split_tensor(self, mixed_x_layer):
        third, features = mixed_x_layer.shape[-1] // 3, self.hidden_size_per_attention_head
        return [x.unflatten(-1, (-1, features)) for x in mixed_x_layer.split(third, -1)]

    def forward(
        self, hidden_states, mask, encoder_output=None, inference_params=None, rotary_pos_emb=None
    ):
        q, k, v = self.split_tensor(self.query_key_value(hidden_states)[0])
        if self.use_gqa:
            k, v = self.repeat_kv(k), self.repeat_kv(v)
        if rotary_pos_emb is not None:
            pair = rotary_pos_emb if isinstance(rotary_pos_emb, tuple) else [rotary_pos_emb] * 2
            q, k = map(apply_rotary_pos_emb, (q, k), pair)
        if not self.use_flash_attn:
            again = self.checkpoint_core_attention
            core = self._checkpointed_attention_forward if again else self.core_attention
            return self.dense(core(q, k, v, mask))
        with tensor_parallel.get_cuda_rng_tracker().fork():
            if self.triton:
                return self.dense(self.core_attention_flash(q, k, v))
            context = self.core_attention_flash(*(x.transpose(0, 1) for x in (q, k, v)))
        return self.dense(context.transpose(0, 1).flatten(2))


def bias_dropout_add(x, bias, residual, prob, training):
    return add_branch(x, bias, residual, prob, training)


def bias_dropout_add_fused_train(x, bias, residual, prob):
    return bias_dropout_add(x, bias, residual, prob, True)


def bias_dropout_add_fused_inference(x, bias, residual, prob):
    return bias_dropout_add(x, bias, residual, prob, False)


class ParallelTransformerLayer(Sums):
    num_experts, drop_path, ds_sequence_parallel_fpdt = 1, None, False

    def __init__(self, number):
        super().__init__(globals())
        self.layer_number = number - 1
        self.input_layernorm, self.self_attention = make_norm(), ParallelAttention(number)
        self.post_attention_layernorm, self.mlp = make_norm(), ParallelMLP()

    def forward(self, x, mask, *unused, inference_params=None, rotary_pos_emb=None):
        normed = self.input_layernorm(x)
        x = self.add(self.self_attention(normed, mask, rotary_pos_emb=rotary_pos_emb), x, normed)
        normed = self.post_attention_layernorm(x)
        return self.add(self.mlp(normed), x, normed), torch.zeros(())


class ParallelTransformerLayerPipe(ParallelTransformerLayer):
    def forward(self, inputs):
        args, has_mask = get_args(), isinstance(inputs, tuple)
        x, mask = inputs if has_mask else (inputs, args.attn_mask)
        x = super().forward(x, mask, rotary_pos_emb=args.rotary_pos_emb)[0]
        return (x, mask) if has_mask else x


class ParallelTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        numbers = range(1, get_args().num_layers + 1)
        self.layers = nn.ModuleList(map(ParallelTransformerLayer, numbers))
        self.final_layernorm = make_norm()

    def forward(self, x, mask, rotary_pos_emb=None):
        for layer in self.layers:
            x, _ = layer(x, mask, rotary_pos_emb=rotary_pos_emb)
        return self.final_layernorm(x)


class LMHeadPipe(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = ColumnParallelLinear(
            get_args().hidden_size, get_args().padded_vocab_size, bias=False
        )

    def forward(self, inputs):
        return self.lm_head(inputs)[0]
