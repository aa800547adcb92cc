"""The pieces that sit between a fork and the ops, on the emulated kernels, without a fork."""

import pytest
import torch
import torch.nn.functional as F

import megatron_kernels as mk
from megatron_kernels import ops
from megatron_kernels.megatron.deepspeedai import flash
from megatron_kernels.megatron.environment import extensions
from megatron_kernels.megatron.fused import elementwise
from megatron_kernels.megatron.patching import Options, Session
from megatron_kernels.megatron.verify import dropout

SESSION = Session(Options())
SESSION.applied.add("extensions")
MODULES = {stand_in.module: stand_in.contents(SESSION) for stand_in in extensions.PATCHES}


@pytest.fixture
def launched():
    """Runs the test on the emulator, and gives the names of the kernels launched so far."""
    torch.manual_seed(0)
    before = ops.launch_counts.copy()
    with mk.use_backend("cuda-emulated"):
        yield lambda: {
            name for backend, name in ops.launch_counts - before if "emulated" in backend
        }


def future(sq, sk):
    return torch.ones(sq, sk, dtype=torch.bool).triu(sk - sq + 1)


@pytest.mark.parametrize("name", [name for name in MODULES if "softmax" in name])
def test_softmax_extensions(launched, name):
    x, dy = torch.randn(2, 2, 3, 9, 9)
    mask, arguments = torch.zeros(9, 9, dtype=torch.bool), ()
    if "triang" in name:
        mask, x, dy = future(9, 9), x.flatten(0, 1), dy.flatten(0, 1)
    elif "masked" in name:
        mask = torch.rand(2, 1, 9, 9) < 0.3
        arguments = (mask,)
    scale = torch.tensor([3])[0]
    y = MODULES[name]["forward"](x, *arguments, scale)
    dx = MODULES[name]["backward"](dy, y, scale)
    expected = (x.requires_grad_() * 3).masked_fill(mask, -torch.inf).softmax(-1)
    torch.testing.assert_close((y, dx), (expected, *torch.autograd.grad(expected, x, dy)))
    assert launched() == {"softmax_forward", "softmax_backward"}


@pytest.mark.parametrize("from_output", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward", "count"),
    [
        ("forward", "backward", 0),
        ("forward_affine", "backward_affine", 2),
        ("forward_affine_mixed_dtypes", "backward_affine", 2),
        ("rms_forward", "rms_backward", 0),
        ("rms_forward_affine", "rms_backward_affine", 1),
        ("rms_forward_affine_mixed_dtypes", "rms_backward_affine", 1),
    ],
)
def test_apexs_norm_extension(launched, forward, backward, count, from_output):
    module, shape = MODULES["fused_layer_norm_cuda"], torch.Size([3, 8])
    x, dy = torch.randn(2, 2, 5, *shape)
    parameters = list(1 + torch.rand(count, *shape))
    y, *stats = module[forward](x, shape, *parameters, 0.01)
    assert [each.shape for each in stats] == [(10,)] * (1 if "rms" in forward else 2)
    assert y._base is None
    stats = [None] * (len(stats) - 1) + stats[-1:] if from_output else stats
    saved = y if from_output else x
    gradients = module[backward](dy, *stats, saved, shape, *parameters, 0.01, from_output)

    inputs = [each.clone().requires_grad_() for each in (x, *parameters)]
    norm = F.rms_norm if "rms" in forward else F.layer_norm
    expected = norm(inputs[0], shape, *inputs[1:], eps=0.01)
    torch.testing.assert_close(y, expected)
    gradients = gradients if count else [gradients]
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, inputs, dy)))
    assert launched() == {"norm_forward", "norm_backward"}


def test_mixed_precision_extension_answers_in_the_weights_dtype(launched):
    module, x, w = (
        MODULES["fused_mix_prec_layer_norm_cuda"],
        torch.randn(4, 8),
        torch.ones(8).half(),
    )
    y, mean, rstd = module["forward_affine"](x, (8,), w, w, 1e-5)
    gradients = module["backward_affine"](y, mean, rstd, x, (8,), w, w, 1e-5)
    torch.testing.assert_close(y, (F.layer_norm(x, (8,)) + 1).half())
    assert [each.dtype for each in gradients] == [torch.float32, torch.half, torch.half]
    assert launched() == {"norm_forward", "norm_backward"}


@pytest.mark.parametrize("kind", ["row", "per token", "scalar", "column"])
def test_dropout_add_takes_any_bias_that_the_layer_expands(launched, kind):
    x, residual, dy = torch.randn(3, 8, 2, 8)
    bias = torch.randn({"per token": x.shape, "scalar": ()}.get(kind, (8,)), requires_grad=True)
    expanded = (bias[:, None, None] if kind == "column" else bias).expand_as(x)
    assert (elementwise.with_row_bias(x, expanded)[1] is bias) == (kind == "row")
    ours, theirs = (
        elementwise.dropout_add(False, SESSION, x, expanded, residual, 0.5),
        x + expanded + residual,
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, bias, dy, True) for y in (ours, theirs)))
    assert "dropout_add_forward" in launched()


@pytest.mark.parametrize("sq", [1, 5])
def test_flash_attention_aligns_its_causal_mask_as_decoding_needs(sq):
    q, k, v = torch.randn(sq, 2, 3, 4), *torch.randn(2, 5, 2, 3, 4)
    scores = torch.einsum("qbhd,kbhd->bhqk", q, k).masked_fill(future(sq, 5), -torch.inf) / 2
    expected = torch.einsum("bhqk,kbhd->qbhd", scores.softmax(-1), v)
    torch.testing.assert_close(flash.FlashAttention(SESSION, True, 0.0).attend(q, k, v), expected)


@pytest.mark.parametrize("kind", [flash.FlashAttention, flash.TritonAttention])
def test_verify_switches_the_dropout_of_either_flash_attention_on(kind):
    dropout.switch_on([module := kind(SESSION, True, 0.0)], 0.25, 0.0, fuses_sums=True)
    assert module.dropout_p == 0.25
