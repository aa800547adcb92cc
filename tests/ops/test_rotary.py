import pytest
import torch
from op_checks import BF16, assert_rounds_to

import megatron_kernels as mk


@pytest.mark.parametrize("rotated", [64, 16, 6])
def test_it_multiplies_complex_numbers_in_a_packed_qkv(device, rotated):
    qkv = torch.randn(5, 2, 3, 3 * 64, device=device, dtype=BF16)
    angles = torch.rand(5, 1, 1, rotated // 2, device=device) * 6
    cos, sin = (torch.cat([t, t], -1).to(BF16) for t in (angles.cos(), angles.sin()))
    turn = torch.complex(cos.cpu().double(), sin.cpu().double())[..., : rotated // 2]
    for x in qkv.split(64, -1)[:2]:
        product = torch.complex(*x[..., :rotated].cpu().double().chunk(2, -1)) * turn
        y = mk.rotary_embedding(x, cos, sin)
        assert_rounds_to(y[..., :rotated], torch.cat([product.real, product.imag], -1))
        assert torch.equal(y[..., rotated:], x[..., rotated:])


def test_double_backward_is_right():
    x = torch.randn(2, 3, 8, dtype=torch.float64, requires_grad=True)
    cos, sin = torch.randn(2, 3, 6, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: mk.rotary_embedding(x, cos, sin) ** 2, x)
