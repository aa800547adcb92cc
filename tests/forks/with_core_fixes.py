"""Checks megatron-core's own code on two tensor-parallel ranks, under `run --disable kernels`."""

# ruff: noqa: E402

import cuda_on_cpu
import torch
import torch.nn.functional as F

import megatron_kernels as mk

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
if DEVICE == "cpu":
    cuda_on_cpu.redirect()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func


def check_masks(reach, has_documents):
    place = torch.arange(32, device=DEVICE)
    back = place[:, None] - place
    mask = (back < 0) | (place[:, None] // 10 != place // 10) if has_documents else None
    hidden = (back < 0 if mask is None else mask) | (back > (reach if reach > 0 else 32))
    options = AttnMaskType.causal, True, attention_mask_func, True, None
    softmax = FusedScaleMaskSoftmax(False, True, *options, (reach, 0) if reach else None)
    x = torch.randn(2, 2, 32, 32, device=DEVICE).bfloat16()
    expected = x.double().masked_fill(hidden, -torch.inf).softmax(-1)
    torch.testing.assert_close(softmax(x, mask), expected.bfloat16())


def check_residual():
    x, residual = torch.randn(3, 8, device=DEVICE).bfloat16(), torch.randn(3, 8, device=DEVICE)
    for fused in (False, True):
        total = get_bias_dropout_add(True, fused)((x, None), residual, 0.0)
        torch.testing.assert_close(total, (x.double() + residual).float())
    config = configure(fp32_residual_connection=True, pipeline_dtype=torch.bfloat16)
    assert config.pipeline_dtype == torch.float32


def configure(**options):
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    rates = {"hidden_dropout": 0, "attention_dropout": 0}
    return TransformerConfig(**sizes, **rates, tensor_model_parallel_size=2, **options)


def check_sums_over_ranks():
    model = GPTModel(configure(softmax_type="learnable"), get_gpt_layer_local_spec(), 40, 8)
    tokens, labels = torch.randint(40, (2, 2, 8), device=DEVICE)
    inputs = tokens, torch.arange(8, device=DEVICE).expand(2, -1), None
    losses = model.to(DEVICE)(*inputs, labels=labels, runtime_gather_output=True)
    logits = model(*inputs, runtime_gather_output=True)
    expected = F.cross_entropy(logits.double().mT, labels, reduction="none").float()
    torch.testing.assert_close(
        *((x, torch.autograd.grad(x.sum(), [*model.parameters()])) for x in (losses, expected)),
        rtol=1e-4,
        atol=1e-4,
    )
    offsets = model.decoder.layers[0].self_attention.core_attention.softmax_offset
    assert tensor_parallel.param_is_not_tensor_parallel_duplicate(offsets)


mk.distributed.init(None if DEVICE == "cuda" else "gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
tensor_parallel.model_parallel_cuda_manual_seed(0)
torch.manual_seed(0)
for case in ((0, True), (4, False), (4, True), (32, True), (-1, False)):
    check_masks(*case)
check_residual()
check_sums_over_ranks()
