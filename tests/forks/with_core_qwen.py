"""Compares core's GPTModel with and without the fusions of Qwen3, of experts and of the head."""

# ruff: noqa: E402

import contextlib
import inspect
from unittest import mock

import cuda_on_cpu
import torch

import megatron_kernels as mk
from megatron_kernels import megatron, ops

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
mk.install(enable=["linear-cross-entropy"])
if DEVICE == "cpu":
    cuda_on_cpu.redirect()

from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig, attention, multi_token_prediction
from megatron.core.transformer.moe import token_dispatcher

from megatron_kernels.megatron.core import promises

QWEN = {
    **{"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2},
    **{"kv_channels": 16, "ffn_hidden_size": 48, "normalization": "RMSNorm", "qk_layernorm": True},
    **{"activation_func": torch.nn.functional.silu, "gated_linear_unit": True},
    **{"hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.2},
    **{"add_bias_linear": False, "bias_activation_fusion": True, "transformer_impl": "local"},
}
KERNELS = {
    "qk-norm": {"split_qkv_forward", "split_qkv_backward"},
    "expert-swiglu": {"weighted_gate_forward", "weighted_gate_backward"},
    "permute": {"list_places", "spread_tokens", "collect_tokens"},
    "three-products": {"redo_weight_gradient"},
}
DENSE = {"qk-norm", "three-products"}
SESSION = megatron.installed()
TEXT = torch.randint(40, (2, 13), generator=torch.Generator().manual_seed(1)).to(DEVICE)
MASK = (TEXT[:, 1:] % 4 > 0).float()


def build(model_options, **options):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    config = TransformerConfig(**QWEN | options)
    layers = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    if config.mtp_num_layers:
        heads = gpt_layer_specs.get_gpt_mtp_block_spec(config, layers, False)
        model_options = {**model_options, "mtp_block_spec": heads}
    model = GPTModel(config, layers, 40, 16, position_embedding_type="rope", **model_options)
    for name, weight in model.to(DEVICE).named_parameters():
        if "layernorm" in name:
            weight.data += torch.randn_like(weight) / 4
    return model


def step(model, weights):
    """Returns the losses, what is logged, and DDP's sums of two micro-batches' gradients."""
    overlap = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True)
    whole = distributed.DistributedDataParallel(model.config, overlap, model)
    whole.zero_grad_buffer()
    logged = multi_token_prediction.MTPLossLoggingHelper.tracker
    logged.clear()
    positions = torch.arange(12, device=DEVICE).expand(2, -1)
    for context in (whole.no_sync, contextlib.nullcontext):
        with context():
            losses = whole(TEXT[:, :-1], positions, None, labels=TEXT[:, 1:], loss_mask=MASK)
            ((losses * weights).sum() / 17).backward()
    whole.finish_grad_sync()
    sums = {name: weight.main_grad for name, weight in model.named_parameters()}
    return {"losses": losses, **sums, **{k: x for k, x in logged.items() if torch.is_tensor(x)}}


def counter():
    return torch.zeros((), dtype=torch.int64, device=DEVICE)


def check(fusions, meddle=None, model_options=(), weights=MASK, **options):
    """Compares the two runs, and checks that of the fusions in KERNELS just these did the work."""
    runs, applied = [], SESSION.applied
    for fused in (False, True):
        SESSION.applied, SESSION.off = (applied, set()) if fused else (set(), {"norm"})
        model = build(dict(model_options), **options)
        model.output_layer.gradient_accumulation_fusion = fused  # core's needs apex
        ops.launch_counts.clear()
        with meddle(model) if meddle else contextlib.nullcontext():
            runs.append(promises._train_step(counter, SESSION, step, model, weights))
        launched = {name for _, name in ops.launch_counts}
        assert fused or not launched
    torch.testing.assert_close(*runs[::-1], rtol=1e-4, atol=1e-5)
    assert {name for name in KERNELS if KERNELS[name] <= launched} == fusions, SESSION.declined
    is_tied = model.share_embeddings_and_output_weights
    weight = model.shared_embedding_or_output_weight() if is_tied else model.output_layer.weight
    assert weight.grad_added_to_main_grad


def hook(name, change):
    def meddle(model):
        stack = contextlib.ExitStack()
        for layer in model.decoder.layers:
            module = layer.self_attention.get_submodule(name)
            stack.enter_context(module.register_forward_hook(lambda _, __, y: change(y)))
        return stack

    return meddle


def doubled(owner, name):
    def meddle(_):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))

    return meddle


def check_qk_norm():
    check(DENSE)
    check(DENSE, model_options={"rotary_percent": 0.5}, no_rope_freq=[0, 1])
    check(DENSE, layernorm_zero_centered_gamma=True, recompute_granularity="selective")
    check(DENSE, hook("linear_qkv", lambda y: (y[0].tanh(), y[1])))
    without = DENSE - {"qk-norm"}
    check(without, hook("k_layernorm", torch.tanh))
    check(without, doubled(attention, "apply_rotary_pos_emb"))
    check(without, rotary_interleaved=True)
    check(without, attention_output_gate=True)


def check_experts():
    every, experts = {*KERNELS}, {"num_moe_experts": 4, "moe_router_topk": 2}
    check(every, **experts)
    experts["moe_token_dispatcher_type"] = "alltoall"
    check(every, **experts | {"num_moe_experts": 32, "num_layers": 1})  # so that some get no token
    check(every, **experts, moe_expert_capacity_factor=0.6)
    padded = {"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True}
    check(every - {"permute"}, **experts, **padded)
    check(every - {"permute"}, doubled(token_dispatcher, "unpermute"), **experts)
    if "clamp_value" in inspect.signature(weighted_bias_swiglu_impl).parameters:
        check(every - {"expert-swiglu"}, **experts, activation_func_clamp_value=0.5)


def check_weighted_way_back():
    x, probs = torch.randn(5, 8, device=DEVICE), torch.rand(5, 3, device=DEVICE)
    marks = probs > 0.4
    rows, _, index, *_ = token_dispatcher.permute(x, marks, num_out_tokens=marks.sum().cpu())
    total = token_dispatcher.unpermute(rows, index, x.shape, probs=probs, routing_map=marks)
    torch.testing.assert_close(total, x * (probs * marks).sum(1, keepdim=True))


def check_only_chunks_out_of_order_are_copied():
    rows, sizes = torch.arange(5.0, device=DEVICE), torch.tensor([2, 0, 3])
    sort = token_dispatcher.sort_chunks_by_idxs
    assert sort(rows, sizes, torch.arange(3))[0] is rows
    for result in sort(rows, sizes, torch.tensor([2, 0, 1]), probs=rows):
        assert result.tolist() == [2, 3, 4, 0, 1]


def check_head():
    tied = {"share_embeddings_and_output_weights": True}
    check(DENSE, model_options=tied)
    check(DENSE, mtp_num_layers=2)
    check(DENSE, model_options=tied, mtp_num_layers=1)
    with mock.patch.object(SESSION, "memory", 16 * 4 * 40 * 32 - 1):
        check({"qk-norm"}, model_options=tied)
    assert not any("otherwise" in why for _, why in SESSION.declined)
    check(DENSE, weights=1 - MASK / 2)  # which breaks the promise, and is exact
    check({"qk-norm"})


mk.distributed.init(None if DEVICE == "cuda" else "gloo")
parallel_state.initialize_model_parallel()
# Without Transformer Engine, core 0.21's own version of this raises.
multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
SESSION.applied.add(promises.NAME)  # as Megatron-LM's training loop would have it
check_qk_norm()
check_experts()
check_weighted_way_back()
check_only_chunks_out_of_order_are_copied()
check_head()
