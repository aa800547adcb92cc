import itertools

import pytest
import torch
from op_checks import BF16, FP32, assert_rounds_to, quick_builds

import megatron_kernels as mk


def leaves(device, cols=37):
    shapes = [(3, 5, cols), (cols,), (3, 5, cols), (cols,), (cols,)]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("p", "used"), list(itertools.product([0, 0.3], [[0], [1], [0, 1]])), ids=str
)
def test_fusing_the_norm_changes_nothing(device, p, used):
    x, bias, residual, weight, norm_bias = inputs = leaves(device)
    grads = [torch.randn_like(x) for _ in used]
    torch.manual_seed(1)
    fused = mk.bias_dropout_add_layer_norm(x, bias, residual, p, weight=weight, norm_bias=norm_bias)
    torch.manual_seed(1)
    total = mk.bias_dropout_add(x, bias, residual, p)
    apart = (mk.layer_norm(total, 37, weight, norm_bias), total)

    assert torch.equal(fused[1], total)
    assert_rounds_to(fused[0], apart[0].detach().cpu())
    ours, theirs = (
        torch.autograd.grad([outputs[i] for i in used], inputs, grads, materialize_grads=True)
        for outputs in (fused, apart)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert_rounds_to(actual, expected.cpu())


@pytest.mark.parametrize("with_bias", [False, True])
def test_gradients_without_dropout(device, with_bias):
    x, bias, residual, *_ = leaves(device)
    dtotal = torch.randn_like(x)
    mk.bias_dropout_add(x, bias if with_bias else None, residual).backward(dtotal)
    assert torch.equal(x.grad, dtotal)
    assert torch.equal(residual.grad, dtotal)
    if with_bias:
        assert_rounds_to(bias.grad, dtotal.cpu().double().sum((0, 1)))


@quick_builds
@pytest.mark.parametrize("dtypes", [(BF16, FP32), (FP32, BF16)], ids=str)
def test_the_total_has_the_wider_dtype(device, dtypes):
    x, residual = (torch.randn(4, 64, device=device, dtype=d, requires_grad=True) for d in dtypes)
    total = mk.bias_dropout_add(x, None, residual)
    dtotal = torch.randn_like(total)
    total.backward(dtotal)
    assert torch.equal(total, x + residual)
    assert torch.equal(x.grad, dtotal.to(x.dtype))
    assert torch.equal(residual.grad, dtotal.to(residual.dtype))
