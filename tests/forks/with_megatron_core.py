"""Checks the real megatron-core after `install()`, in a process of its own."""

# ruff: noqa: E402

import importlib.util
import inspect

import torch
import torch.nn.functional as F

import megatron_kernels as mk
from megatron_kernels import ops

mk.install()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions import fused_bias_dropout, fused_bias_swiglu, fused_cross_entropy
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer import clip_grads
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.utils import attention_mask_func


def check_softmax(kind, sq, sk, mask):
    x, dy = torch.randn(2, 1, 3, sq, sk)
    results = []
    for fusion in (True, False):
        softmax = FusedScaleMaskSoftmax(False, False, kind, fusion, attention_mask_func, True, 2)
        before = ops.launch_counts["cuda-emulated", "softmax_backward"]
        y = softmax(x.requires_grad_(), mask)
        results.append((y, *torch.autograd.grad(y, x, dy)))
        assert ops.launch_counts["cuda-emulated", "softmax_backward"] - before == fusion
    torch.testing.assert_close(*results)


def check_norm(normalization, reference):
    config = TransformerConfig(
        num_layers=1, hidden_size=24, num_attention_heads=2, normalization=normalization
    )
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=normalization)
    norm = spec.submodules.input_layernorm(config=config, hidden_size=24, eps=0.01)
    norm.load_state_dict(reference.state_dict())
    x, before = torch.randn(5, 24), ops.launch_counts["cuda-emulated", "norm_forward"]
    torch.testing.assert_close(norm(x), reference(x))
    assert ops.launch_counts["cuda-emulated", "norm_forward"] == before + 1


def compare(kernel, ours, theirs, *inputs):
    """`theirs` is megatron-core's own unfused code."""
    results = []
    for function in (ours, theirs):
        before = ops.launch_counts["cuda-emulated", kernel]
        y = function(*(x.requires_grad_() * 1 for x in inputs))
        dy = torch.linspace(-1, 1, y.numel()).view_as(y)
        results.append((y, *torch.autograd.grad(y, inputs, dy)))
        assert (ops.launch_counts["cuda-emulated", kernel] > before) == (function is ours)
    torch.testing.assert_close(*results)


def small_config(**options):
    sizes = {"num_layers": 1, "hidden_size": 24, "num_attention_heads": 2}
    return TransformerConfig(**sizes, use_cpu_initialization=True, **options)


def check_mlp(activation, gated):
    config = small_config(
        activation_func=activation, gated_linear_unit=gated, bias_activation_fusion=True
    )
    mlp = MLP(config, gpt_layer_specs.get_gpt_layer_local_spec().submodules.mlp.submodules)
    torch.nn.init.normal_(mlp.linear_fc1.bias)

    def unfused(x):
        config.bias_activation_fusion = False
        if activation is F.gelu:  # whose fusion has the tanh form
            config.activation_func = mlp.activation_func = lambda x: F.gelu(x, approximate="tanh")
        return mlp(x)[0]

    compare("activation_backward", lambda x: mlp(x)[0], unfused, 10 * torch.randn(5, 2, 24))


def check_swiglu_with_an_option():
    x, before = torch.randn(2, 8), ops.launch_counts.total()
    with torch.compiler.set_stance("force_eager"):  # core's own would compile C++
        y = fused_bias_swiglu.bias_swiglu_impl(x, None, fp8_input_store=True)
    torch.testing.assert_close(y, F.silu(x[:, :4]) * x[:, 4:])
    assert ops.launch_counts.total() == before


def check_dropout_add():
    def add(fused, training, rate):
        function = fused_bias_dropout.get_bias_dropout_add(training, fused)
        return lambda x, bias, residual: function((x, bias), residual, rate)

    inputs = torch.randn(5, 2, 24), torch.randn(24), torch.randn(5, 2, 24)
    for mode in ((True, 0.0), (True, 1.0), (False, 0.5)):
        compare("dropout_add_backward", add(True, *mode), add(False, *mode), *inputs)


def check_losses():
    target, logits = torch.randint(40, (5, 2)), torch.randn(5, 2, 40)
    own = tensor_parallel.cross_entropy._VocabParallelCrossEntropy.apply
    group = parallel_state.get_tensor_model_parallel_group()
    compare(
        "cross_entropy_backward",
        lambda x: tensor_parallel.vocab_parallel_cross_entropy(x, target, 0.1),
        lambda x: own(x, target, 0.1),
        logits,
    )
    compare(
        "cross_entropy_backward",
        lambda x: fused_cross_entropy.fused_vocab_parallel_cross_entropy(x, target, group),
        lambda x: own(x, target, 0.0),
        logits,
    )


def check_rotary():
    angles, config = torch.randn(5, 1, 1, 8), small_config()
    own = inspect.unwrap(rope_utils._apply_rotary_pos_emb_bshd)
    compare(
        "rotary",
        lambda x: rope_utils.apply_rotary_pos_emb(x, angles, config, mscale=1.5),
        lambda x: own(x, angles, mscale=1.5),
        torch.randn(5, 2, 2, 12),
    )
    x, config = torch.randn(5, 2, 2, 8), small_config(rotary_interleaved=True)
    interleaved = own(x, angles, rotary_interleaved=True)  # for which there is no kernel
    assert torch.equal(rope_utils.apply_rotary_pos_emb(x, angles, config), interleaved)


def check_clipping():
    """Calls what core's clipping does, whose own two functions insist on a GPU."""
    gradients, flag = [torch.tensor([3.0]), torch.tensor([4.0])], torch.zeros(1, dtype=torch.int)
    apply = clip_grads.multi_tensor_applier
    assert clip_grads.l2_norm_impl.__module__.startswith("megatron_kernels.")
    assert apply(clip_grads.l2_norm_impl, flag, [gradients], False)[0] == 5
    apply(clip_grads.multi_tensor_scale_impl, flag, [gradients, gradients], 0.5)
    assert torch.cat(gradients).tolist() == [1.5, 2.0]


torch.manual_seed(0)
documents = torch.ones(1, 1, 9, 9, dtype=torch.bool).triu(1)
documents[..., 4:, :4] = True
check_softmax(AttnMaskType.causal, 9, 9, documents)
check_softmax(AttnMaskType.causal, 9, 9, documents.triu(1))
for keys in (8192, 16384, 4099):
    check_softmax(AttnMaskType.padding, 2, keys, torch.rand(1, 1, 2, keys) < 0.5)
check_norm("LayerNorm", torch.nn.LayerNorm(24, 0.01))
check_norm("RMSNorm", torch.nn.RMSNorm(24, 0.01))
assert not gpt_layer_specs.HAVE_APEX
assert not any(map(importlib.util.find_spec, ("amp_C", "fused_weight_gradient_mlp_cuda")))

mk.distributed.init("gloo")
parallel_state.initialize_model_parallel()
check_mlp(F.gelu, gated=False)
check_mlp(F.gelu, gated=True)
check_mlp(F.silu, gated=True)
check_swiglu_with_an_option()
check_dropout_add()
check_clipping()
check_losses()
check_rotary()
