import pytest
import torch
import torch.nn.functional as F
from op_checks import FP32, assert_rounds_to

import megatron_kernels as mk


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_gelu_is_accurate_at_each_point_and_in_the_tails(device, approximate):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-6e4, -100, 100, 6e4])])
    ours, exact = x.to(device, copy=True).requires_grad_(), x.double().requires_grad_()
    y, exact_y = mk.bias_gelu(ours, approximate=approximate), F.gelu(exact, approximate=approximate)
    (y.sum() + exact_y.sum().float()).backward()
    eps = torch.finfo(FP32).eps
    assert ((y.cpu() - exact_y).abs() <= 4 * eps * x.abs().clamp(min=1)).all()
    assert (ours.grad.cpu() - exact.grad).abs().max() <= 16 * eps


def test_swiglu_gates_with_the_first_half(device):
    y = mk.swiglu(torch.tensor([0.0, 100, -100, 5, 2, 3], device=device))
    assert y.tolist() == pytest.approx([0, 200, 0], abs=1e-30)


def test_swiglu_can_gate_with_the_second_half(device):
    x, bias = (torch.randn(*rows, 74, device=device, requires_grad=True) for rows in ([5], []))
    dy = torch.randn(5, 37, device=device)
    second = mk.swiglu(x, bias, gate="second")
    first = mk.swiglu(x.roll(37, -1), bias.roll(37))
    assert_rounds_to(second, first.detach())
    for ours, expected in zip(
        *(torch.autograd.grad(y, (x, bias), dy) for y in (second, first)), strict=True
    ):
        assert_rounds_to(ours, expected)
