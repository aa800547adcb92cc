"""Builds megatron-core's GPTModel from our spec, or from its own after `install()`, and compares.

The reference is core's local spec on core's own code. Each mode needs a process of its own.
"""

# ruff: noqa: E402

import dataclasses
import functools
import inspect
import sys
from unittest import mock

import cuda_on_cpu
import torch
import torch.nn.functional as F

import megatron_kernels as mk
from megatron_kernels import megatron, ops

MODE = sys.argv[1]
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
if MODE == "install":
    mk.install(attention="sdpa", enable=["linear-cross-entropy"])
if DEVICE == "cpu":
    cuda_on_cpu.redirect()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig, dot_product_attention

from megatron_kernels.attention import kernels as fused_attention

LLAMA = {
    "normalization": "RMSNorm",
    "activation_func": F.silu,
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "num_query_groups": 2,
}
attended = []


def configure(fused, **options):
    switches = dict.fromkeys(("masked_softmax_fusion", "bias_dropout_fusion"), fused)
    usual = {"hidden_dropout": 0, "attention_dropout": 0, "init_method_std": 0.2, **switches}
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
    return TransformerConfig(**sizes, transformer_impl="local", **usual | options)


def build(config, layers=None, kind=GPTModel):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    layers = layers or get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm)
    return kind(config, layers, 40, 16, position_embedding_type="rope").to(DEVICE)


def step(model, mask=None):
    """Returns the losses and every gradient, and the names of the kernels that made them."""
    ops.launch_counts.clear()
    attended.clear()
    text = torch.randint(40, (2, 13), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    positions = torch.arange(12, device=DEVICE).expand(2, -1)
    losses = model(text[:, :-1], positions, mask, labels=text[:, 1:])
    losses.mean().backward()
    results = {"losses": losses, **{name: p.grad for name, p in model.named_parameters()}}
    return results, {name for _, name in ops.launch_counts} | {*attended}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def documents():
    mask = torch.ones(2, 1, 12, 12, dtype=torch.bool, device=DEVICE).triu(1)
    mask[..., 5:, :5] = True
    return mask


def check_spec(mask=None, fuses_attention=True, **options):
    from megatron_kernels.megatron import spec

    config = configure(True, use_te_activation_func=True, **options)
    if "window_size" in options:  # core alone would let a causal layer see ahead
        options["window_size"] = options["window_size"][0], 0
    ours, theirs = build(config, spec.block_spec(config)), build(configure(False, **options))
    assert_same(ours.state_dict(), theirs.state_dict())
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group()}
    assert layout(ours, metadata) == layout(theirs, metadata)
    (results, kernels), (expected, none) = step(ours, mask), step(theirs, mask)
    assert_same(results, expected)
    assert kernels >= {"norm_backward", "activation_backward", "dropout_add_forward"}
    assert (("sdpa" in kernels), none) == (fuses_attention, set())


def layout(model, metadata):
    shards = model.sharded_state_dict(metadata=metadata).items()
    return {name: (shard.key, getattr(shard, "global_shape", None)) for name, shard in shards}


def check_spec_refuses_experts():
    from megatron_kernels.megatron import spec

    try:
        build(configure(True, num_moe_experts=2), spec.layer_spec)
    except mk.MegatronKernelsError as error:
        assert "the config sets num_moe_experts" in str(error)
    else:
        raise AssertionError("it built a dense model in place of one with experts")


def check_zero_centered_norm():
    from megatron_kernels.megatron.spec import Norm

    config = configure(True, layernorm_zero_centered_gamma=True, persist_layer_norm=True)
    norm, x = Norm(config, 32, 1e-3).to(DEVICE), torch.randn(5, 32, device=DEVICE)
    assert not norm.weight.any()
    assert_same(norm(x), F.layer_norm(x, [32], eps=1e-3))


def check_packed_sequences():
    """Core's own attention refuses them, so each is run alone for the reference."""
    model, text = build(configure(True, **LLAMA)), torch.randint(40, (1, 13), device=DEVICE)
    bounds = torch.tensor([0, 5, 12], dtype=torch.int32, device=DEVICE)
    packed = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=7, max_seqlen_kv=7)
    attended.clear()
    ours = model(text[:, :-1], None, None, labels=text[:, 1:], packed_seq_params=packed)
    assert "sdpa" in attended
    parts = (
        model(text[:, a:b], None, None, labels=text[:, a + 1 : b + 1]) for a, b in ((0, 5), (5, 12))
    )
    both = ours, torch.cat(list(parts), 1)
    assert_same(*((y, torch.autograd.grad(y.sum(), list(model.parameters()))) for y in both))


def check_meddling(meddle, kind=GPTModel, *, lost, **options):
    """`lost` is the fusion that must step back, or None if the user's change can't hinder one."""
    runs = []
    session = megatron.installed()
    applied = set(session.applied)
    for fused in (True, False):
        session.applied, session.off = (applied, set()) if fused else (set(), {"norm"})
        model = build(configure(fused, **LLAMA, **options), kind=kind)
        undo = meddle(model)
        runs.append(step(model))
        if inspect.isfunction(undo):
            undo()
    session.applied, session.off = applied, set()
    (results, kernels), (expected, none) = runs
    assert_same(results, expected)
    assert not none
    assert {"sdpa", "linear"} - kernels == ({lost} if lost else set()), kernels


def check_overwritten_logits(meddle, overwritten):
    """Where the logits fit, they are made. Only those that nobody else gets may be overwritten."""
    session = megatron.installed()
    by_default = dataclasses.replace(session.options, enabled=frozenset())
    model = build(configure(True, **LLAMA))
    meddle(model)
    expected, _ = step(model)
    model.zero_grad()
    with mock.patch.object(session, "options", by_default):
        results, kernels = step(model)
    assert_same(results, expected)
    assert "linear" not in kernels
    assert ("overwrite" in kernels) == (overwritten and torch.__version__ >= "2.5")


def hook(path, change):
    return lambda model: model.get_submodule(path).register_forward_hook(change)


def replace(owner, name, change):
    def meddle(_):
        original = vars(owner)[name]
        setattr(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))
        return lambda: setattr(owner, name, original)

    return meddle


def in_every_layer(path, change):
    return lambda model: [hook(f"decoder.layers.{i}.{path}", change)(model) for i in range(2)]


def double_own_loss(model):
    if "vocab_parallel_cross_entropy" not in vars(model):  # before core 0.20
        return replace(tensor_parallel, "vocab_parallel_cross_entropy", lambda x: 2 * x)(model)
    own = model.vocab_parallel_cross_entropy
    model.vocab_parallel_cross_entropy = lambda *args: 2 * own(*args)


def give_output_bias(model):
    model.output_layer.bias = torch.nn.Parameter(torch.linspace(-1, 1, 40, device=DEVICE))


class WithZLoss(GPTModel):
    def compute_language_model_loss(self, labels, logits):
        z = logits.logsumexp(-1).T
        return super().compute_language_model_loss(labels, logits.clone()) + 0.1 * z**2


def watch(owner, name, label):
    original = getattr(owner, name)
    note = functools.wraps(original)(lambda *a, **k: attended.append(label) or original(*a, **k))
    setattr(owner, name, note)


mk.distributed.init(None if DEVICE == "cuda" else "gloo")
parallel_state.initialize_model_parallel()
watch(fused_attention, "attend", "sdpa")
watch(mk, "linear_cross_entropy", "linear")
watch(ops.cross_entropy, "cross_entropy_gradient_in_place", "overwrite")
if MODE == "spec":
    check_spec()
    check_spec(**LLAMA, qk_layernorm=True)
    check_spec(documents(), **LLAMA, apply_query_key_layer_scaling=True)
    check_spec(activation_func=F.gelu, gated_linear_unit=True, softmax_scale=0.7)
    check_spec(window_size=(3, 0))
    check_spec(fuses_attention=False, window_size=(3, 2))
    check_spec(fuses_attention=False, softmax_type="off-by-one")
    check_spec_refuses_experts()
    check_zero_centered_norm()
else:
    core = "self_attention.core_attention"
    check_meddling(lambda model: None, lost=None)
    check_packed_sequences()
    check_meddling(in_every_layer(core, lambda _, args, y: y.mul_(2)), lost=None)
    check_meddling(in_every_layer("input_layernorm", lambda _, args, y: y.mul_(2)), lost=None)
    check_meddling(in_every_layer(f"{core}.attention_dropout", lambda *a: a[2] ** 2), lost="sdpa")
    check_meddling(in_every_layer(f"{core}.scale_mask_softmax", lambda *a: a[2] / 2), lost="sdpa")
    attention = dot_product_attention.DotProductAttention
    check_meddling(replace(attention, "forward", lambda y: y.mul_(2)), lost=None)
    check_meddling(hook("output_layer", lambda _, args, y: (y[0].tanh() * 1, None)), lost="linear")
    check_meddling(give_output_bias, lost="linear")
    check_meddling(double_own_loss, lost="linear")
    check_meddling(lambda model: None, WithZLoss, lost="linear")
    check_overwritten_logits(lambda model: None, True)
    check_overwritten_logits(hook("output_layer", lambda *_: None), False)
