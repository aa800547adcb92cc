import pytest
import torch
import torch.nn.functional as F
from op_checks import FP32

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
