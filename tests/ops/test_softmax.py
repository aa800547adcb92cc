import math
import random

import pytest
import torch
from op_checks import (
    BF16,
    FP16,
    FP32,
    assert_accurate,
    assert_rounds_to,
    case,
    on_64_lanes,
    quick_builds,
    swept,
)

import megatron_kernels as mk

softmax = mk.scaled_masked_softmax


def uniform_over(visible):
    return visible.double() / visible.sum(-1, keepdim=True).clamp(min=1)


def both_ways(x, *args, dy=None, **options):
    x = x.detach().requires_grad_()
    y = softmax(x, *args, **options)
    return y.detach(), torch.autograd.grad(y, x, torch.randn_like(y) if dy is None else dy)[0]


@pytest.mark.parametrize("keys", [2049, 4097, 8191, 8192, 8193, 16385, 32769])
def test_no_length_cap(device, keys):
    mask = torch.rand(1, 1, 4, keys, device=device) < 0.3
    y = softmax(torch.zeros(1, 4, 4, keys, dtype=FP16, device=device), mask)
    assert_rounds_to(y, uniform_over(~mask.cpu()))


@pytest.mark.parametrize("name", ["causal_softmax", "masked_softmax"])
def test_every_short_row(device, name):
    for keys in range(1, 301):
        assert_accurate(case(name, (2, 2, 4, keys), FP32), device)


def test_causal_rows_end_at_the_diagonal(device):
    for size in (17, 16, 33, 1, 130, 17):
        y = softmax(torch.zeros(1, 3, size, size, device=device), causal=True)
        assert_rounds_to(y, uniform_over(torch.ones(size, size).tril()))


@quick_builds
@pytest.mark.parametrize("name", ["causal_softmax", "causal_softmax_dropout"])
@pytest.mark.parametrize("size", [1032, 521])
def test_the_diagonal_crosses_every_warp(device, name, size):
    assert_accurate(case(name, (1, 1, size, size), BF16), device)


@on_64_lanes
@quick_builds
@pytest.mark.parametrize("name", ["causal_softmax", "causal_softmax_dropout"])
@pytest.mark.parametrize("keys", [504, swept(1016)])
def test_rows_that_share_a_warp_end_in_different_vectors(device, name, keys):
    assert_accurate(case(name, (1, 2, keys - 1, keys), BF16), device)


def test_a_dead_row_is_zero(device):
    mask = torch.zeros(4, 32, dtype=torch.bool, device=device)
    mask[1] = True
    dy = torch.arange(32.0, device=device).expand(1, 4, 4, 32)
    y, dx = both_ways(torch.zeros(1, 4, 4, 32, device=device), mask, dy=dy)
    alive = torch.tensor([1, 0, 1, 1])[:, None]
    assert_rounds_to(y, alive / 32)
    assert_rounds_to(dx, alive * (torch.arange(32) - 15.5) / 32)


def test_a_row_of_minus_infinity_is_zero(device):
    y, dx = both_ways(torch.full((2, 32), -math.inf, device=device))
    assert not y.any()
    assert not dx.any()


def test_hidden_keys_are_not_a_finite_fill(device):
    y = softmax(torch.full((32,), -20000.0, device=device), torch.arange(32, device=device) >= 2)
    assert y.tolist() == [0.5, 0.5] + [0] * 30


@pytest.mark.parametrize("dropout_p", [0, 0.25])
@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_what_hidden_keys_hold_does_not_matter(device, junk, dropout_p):
    x, dy = torch.randn(2, 2, 37, 37, device=device)
    mask = torch.rand(37, 37, device=device) < 0.3
    hidden = mask | torch.ones_like(mask).triu(1)
    results = []
    for fill in (0, junk):
        torch.manual_seed(1)
        filled_x, filled_dy = x.masked_fill(hidden, fill), dy.masked_fill(hidden, fill)
        results.append(both_ways(filled_x, mask, causal=True, dropout_p=dropout_p, dy=filled_dy))
    for clean, dirty in zip(*results, strict=True):
        assert torch.equal(clean, dirty)
        assert not dirty[:, hidden].any()


@pytest.mark.parametrize("dropout_p", [0, 0.25])
@pytest.mark.parametrize("overflow", [math.nan, math.inf])
def test_an_overflow_reaches_the_loss_scaler(device, overflow, dropout_p):
    x = torch.randn(3, 37, device=device)
    x[1, 5] = overflow
    mask = torch.arange(37, device=device) >= 30
    for result in both_ways(x, mask, dropout_p=dropout_p):
        assert not result[1, :30].isfinite().any()
        assert result[[0, 2]].isfinite().all()
        assert not result[:, 30:].any()


@pytest.mark.parametrize(
    ("queries", "keys", "visible"), [(4, 32, [29, 30, 31, 32]), (1, 33, [33]), (3, 2, [0, 1, 2])]
)
def test_causal_aligns_bottom_right(device, queries, keys, visible):
    y = softmax(torch.zeros(1, 2, queries, keys, device=device), causal=True)
    assert_rounds_to(y, uniform_over(torch.arange(keys) < torch.tensor(visible)[:, None]))


def test_the_mask_still_applies_when_causal(device):
    mask = torch.arange(32, device=device) == 0
    y = softmax(torch.zeros(1, 4, 32, 32, device=device), mask, causal=True)
    assert y[0, 3, :3, :4].tolist() == [[0, 0, 0, 0], [0, 1, 0, 0], [0, 0.5, 0.5, 0]]


def test_a_transposed_input(device):
    x, dy = torch.randn(2, 2, 3, 32, 32, device=device).transpose(-1, -2)
    expected = both_ways(x.contiguous(), causal=True, dy=dy.contiguous())
    assert all(map(torch.equal, both_ways(x, causal=True, dy=dy), expected))


@pytest.mark.parametrize("keys", [32, 1024])
def test_every_way_that_a_mask_broadcasts(device, keys):
    shape, rng = (2, 3, 4, keys), random.Random(keys)
    x = torch.randn(shape, device=device)
    for pattern in range(16):
        sizes = [size if pattern >> axis & 1 else 1 for axis, size in enumerate(shape)]
        mask = torch.rand(sizes, device=device) < 0.4
        mask = mask.to(torch.uint8) * 7 if rng.random() < 0.5 else mask
        exact = x.cpu().double().masked_fill(mask.cpu().bool(), -math.inf).softmax(-1)
        assert_rounds_to(softmax(x, mask), exact.nan_to_num())


def test_more_axes_than_the_kernel_maps(device):
    x = torch.randn(*[2] * 8, 32, device=device)
    mask = torch.rand(*[2, 1] * 4, 32, device=device) < 0.3
    exact = x.cpu().double().masked_fill(mask.cpu(), -math.inf).softmax(-1)
    assert_rounds_to(softmax(x, mask), exact)


@pytest.mark.parametrize("scale", [0, -1.5, 3, torch.tensor(2), torch.tensor(-0.5)], ids=str)
def test_any_scale(device, scale):
    x, dy = torch.randn(2, 5, 32, device=device)
    mask = torch.arange(32) % 3 == 0
    exact_x = x.cpu().double().requires_grad_()
    exact = (exact_x * scale).masked_fill(mask, -math.inf).softmax(-1)
    (exact_dx,) = torch.autograd.grad(exact, exact_x, dy.cpu().double())
    for given in (scale, torch.as_tensor(scale).to(device)):
        y, dx = both_ways(x, mask.to(device), given, dy=dy)
        assert_rounds_to(y, exact.detach())
        assert_rounds_to(dx, exact_dx)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("scale", "row", "expected"),
    [
        (-1, [math.inf, 0, 0], [0, 0.5, 0.5]),
        (-1, [math.inf] * 3, [0, 0, 0]),
        (-1, [-math.inf, 0, 0], [math.nan] * 3),
        (0, [math.inf, 0, 0], [math.nan] * 3),
        (0, [-math.inf] * 3, [math.nan] * 3),
    ],
    ids=str,
)
def test_infinities_count_as_they_are_once_scaled(device, scale, row, expected, on_device):
    x = torch.tensor([*row, math.inf], device=device)
    hidden = torch.arange(4, device=device) == 3
    y, dx = both_ways(x, hidden, torch.tensor(scale, device=device) if on_device else scale)
    assert y.tolist() == pytest.approx([*expected, 0], nan_ok=True)
    assert torch.equal(dx.isnan(), y.isnan())


def test_scaling_does_not_overflow(device):
    x = torch.tensor([3e38, 3e38, -3e38], device=device)
    assert softmax(x, scale=100.0).tolist() == [0.5, 0.5, 0]


def test_dropout_saves_no_mask_and_no_probabilities(device):
    x = torch.randn(2, 2, 32, 32, device=device, requires_grad=True)
    y = softmax(x, causal=True, dropout_p=0.5)
    others = [t for t in y.grad_fn.saved_tensors if t is not None and t is not x]
    assert sorted(t.numel() for t in others) == [2, 2 * 2 * 32 * 2]
