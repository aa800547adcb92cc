"""Judges a sound bf16 model with experts as `verify` does, for twenty seeds in one process."""

# ruff: noqa: E402

import cuda_on_cpu
import torch
import torch.nn.functional as F

import megatron_kernels as mk
from megatron_kernels import megatron
from megatron_kernels.megatron.verify import comparison, gradients
from megatron_kernels.megatron.verify.routing import Routing
from megatron_kernels.megatron.verify.training import Training

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
mk.install()
if DEVICE == "cpu":
    cuda_on_cpu.redirect()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

QWEN3 = {
    **{"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_query_groups": 2},
    **{"normalization": "RMSNorm", "qk_layernorm": True, "add_bias_linear": False},
    **{"activation_func": F.silu, "gated_linear_unit": True, "init_method_std": 0.05},
    **{"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 64},
    **{"hidden_dropout": 0, "attention_dropout": 0, "moe_token_dispatcher_type": "alltoall"},
}
session = megatron.installed()
applied, off = set(session.applied), session.off


def train(seed, routing, fused, dtype):
    session.applied, session.off = (applied, off) if fused else (set(), {"norm"})
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    torch.manual_seed(seed)
    switches = ("masked_softmax_fusion", "bias_dropout_fusion", "bias_activation_fusion")
    config = TransformerConfig(**QWEN3, **dict.fromkeys(switches, fused))
    layers = get_gpt_layer_local_spec(num_experts=4, qk_layernorm=True, normalization="RMSNorm")
    model = GPTModel(config, layers, 128, 64, position_embedding_type="rope")
    model.to(DEVICE, torch.bfloat16).to(dtype)
    routing.attach(model.modules())
    text = torch.randint(128, (4, 65)).to(DEVICE)
    with gradients.collected(dict(model.named_parameters())) as sums:
        loss = model(text[:, :-1], None, None, labels=text[:, 1:]).float().mean()
        loss.backward()
    return Training(dtype, [loss.item()], gradients=sums)


def fails(seed, routings):
    kinds = (True, torch.bfloat16), (False, torch.bfloat16), (False, torch.float32)
    fused, unfused, truth = (train(seed, r, *kind) for r, kind in zip(routings, kinds, strict=True))
    return bool(comparison.compare(fused, unfused, 0, truth).failures)


mk.distributed.init(None if DEVICE == "cuda" else "gloo")
parallel_state.initialize_model_parallel()
alarms = [seed for seed in range(1, 21) if fails(seed, [Routing()] * 3)]
assert not alarms, alarms
assert {"norm", "qk-norm", "permute"} <= session.fused
# Left to choose for themselves, the runs do disagree.
assert any(fails(seed, [Routing() for _ in range(3)]) for seed in range(1, 21))
