import pytest
import torch
from op_checks import BF16, assert_rounds_to, quick_builds

import megatron_kernels as mk
from megatron_kernels.ops import launch_counts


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


@quick_builds
@pytest.mark.parametrize("rotated", [64, 6])
def test_grouped_q_and_k_of_a_packed_qkv_take_one_launch_each_way(device, backend, rotated):
    qkv = torch.randn(5, 2, 3, 4 + 2, 64, device=device, dtype=BF16, requires_grad=True)
    cos, sin = torch.randn(2, 5, 1, 1, 1, rotated, device=device)
    q, k, _ = qkv.split([4, 1, 1], 3)
    grads = torch.randn_like(q), torch.randn_like(k)
    together = mk.rotary_embedding_qk(q, k, cos, sin)
    together += torch.autograd.grad(together, qkv, grads)
    assert launch_counts.total() == (0 if backend == "torch" else 2)
    apart = mk.rotary_embedding(q, cos, sin), mk.rotary_embedding(k, cos, sin)
    apart += torch.autograd.grad(apart, qkv, grads)
    assert all(map(torch.equal, together, apart))


@quick_builds
@pytest.mark.parametrize("heads", [(2, 3), (0, 3), (2, 0)], ids=str)
@pytest.mark.parametrize("used", [0, 1])
def test_one_of_q_and_k_may_be_empty_or_unused(device, heads, used):
    pair = [torch.randn(5, count, 37, device=device, requires_grad=True) for count in heads]
    cos, sin = torch.randn(2, 5, 1, 36, device=device)
    y, expected = (
        mk.rotary_embedding_qk(*pair, cos, sin)[used],
        mk.rotary_embedding(pair[used], cos, sin),
    )
    assert torch.equal(y, expected)
    y.backward(expected)
    assert torch.equal(pair[used].grad, torch.autograd.grad(expected, pair[used], expected)[0])
    assert pair[1 - used].grad is None
