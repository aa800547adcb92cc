"""Checks the real megatron-core after `install()`, in a process of its own."""

import importlib.util

import torch

import megatron_kernels as mk
from megatron_kernels import ops

mk.install()

from megatron.core import parallel_state  # noqa: E402
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax  # noqa: E402
from megatron.core.models.gpt import gpt_layer_specs  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.enums import AttnMaskType  # noqa: E402
from megatron.core.transformer.utils import attention_mask_func  # noqa: E402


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
