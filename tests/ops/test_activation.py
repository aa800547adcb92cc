import math

import pytest
import torch
import torch.nn.functional as F
from op_checks import FP32, assert_rounds_to, quick_builds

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
    assert y.tolist() == pytest.approx([0, 200, 0], rel=2**-22, abs=1e-30)  # rcp.approx, rounded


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


GATES = {
    "silu": lambda a: a / (1 + math.exp(-a)),
    "gelu": lambda a: a * (1 + math.erf(a / math.sqrt(2))) / 2,
    "gelu_tanh": lambda a: a * (1 + math.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))) / 2,
    "relu": lambda a: max(a, 0),
    "identity": lambda a: a,
}


@quick_builds
@pytest.mark.parametrize("activation", GATES)
def test_each_gate_is_its_formula_and_keeps_nan(device, backend, activation):
    points = [-3, -0.5, 0, 0.25, 2.5]
    # On some CPUs, torch's own fp32 GELU is further from the formula than the kernels may be.
    dtype = torch.float64 if backend == "torch" else FP32
    x = torch.tensor([2.0] * 6 + [*points, math.nan], device=device, dtype=dtype)
    y = mk.gated_activation(x, activation=activation, gate="second")
    assert y[:-1].tolist() == pytest.approx([2 * GATES[activation](a) for a in points], abs=1e-6)
    assert y[-1].isnan()


@pytest.mark.parametrize("probs_dtype", [torch.bfloat16, torch.float64])
def test_a_weighted_gate_in_the_second_half(device, probs_dtype):
    x = torch.randn(5, 2 * 1000).to(device, torch.bfloat16).requires_grad_()
    probs = torch.tensor([0, 1, 0.3, -2, 1e-3], dtype=probs_dtype, requires_grad=True)
    wide = [t.detach().cpu().double().requires_grad_() for t in (x, probs)]
    y = mk.weighted_gated_activation(x, probs.to(device), gate="second")
    exact = wide[0][:, :1000] * torch.nn.functional.silu(wide[0][:, 1000:]) * wide[1][:, None]
    dy = torch.randn_like(y)
    dx, dprobs = torch.autograd.grad(y, (x, probs), dy)
    exact_dx, exact_dprobs = torch.autograd.grad(exact, wide, dy.cpu().double())
    assert_rounds_to(y, exact.detach())
    assert_rounds_to(dx, exact_dx)
    assert dprobs.dtype == probs_dtype
    assert_rounds_to(dprobs, exact_dprobs)
