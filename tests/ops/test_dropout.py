import itertools

import pytest
import torch
from op_checks import BF16, FP32, assert_rounds_to, on_64_lanes, quick_builds
from torch.utils.checkpoint import checkpoint

import megatron_kernels as mk
from megatron_kernels.ops.dropout_add import dropout_add_forward
from megatron_kernels.runtime import dropout

# The known answers that Random123 publishes for Philox4x32-10: counter, key and result.
KNOWN_ANSWERS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return [int(word, 16) for word in text.split()]


def kept(device, shape=(64, 1024), p=0.5, dtype=FP32):
    x = torch.ones(shape, device=device, dtype=dtype)
    return mk.bias_dropout_add(x, None, torch.zeros_like(x), p) != 0


def assert_independent(a, b):
    """Two fair coins agree half the time, here to within five standard deviations."""
    assert abs((a == b).float().mean() - 0.5) < 2.5 / a.numel() ** 0.5


@pytest.mark.parametrize(("counter", "key", "result"), KNOWN_ANSWERS)
def test_the_formula_gives_the_known_answers(counter, key, result):
    halves = torch.tensor(words(f"{key} {counter}")).to(torch.int32).view(torch.int64)
    assert [int(word) for word in dropout.philox(*halves)] == words(result)


@on_64_lanes
def test_the_kernel_gives_the_known_answer(device):
    """An element is kept exactly up to the rate that its 16 bits spell."""
    x, seed = torch.ones(8, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    bits = [half for word in words(KNOWN_ANSWERS[0][2]) for half in (word & 0xFFFF, word >> 16)]
    for element, value in enumerate(bits):
        assert dropout_add_forward(x, None, 0 * x, value / 2**16, seed)[element] != 0
        assert dropout_add_forward(x, None, 0 * x, (value + 1) / 2**16, seed)[element] == 0


@quick_builds
def test_the_bits_depend_on_nothing_but_the_seed_and_position(device):
    count = 2**10 * 3 * 5
    torch.manual_seed(3)
    expected = dropout.formula(torch.ones(count), 0.5, dropout.draw_seed("p", 0.5, device).cpu())
    for cols, dtype in itertools.product([15, 64, 5120], [BF16, FP32]):
        torch.manual_seed(3)
        assert torch.equal(
            kept(device, (count // cols, cols), 0.5, dtype).cpu().flatten(), expected != 0
        )
        torch.manual_seed(3)
        scores = torch.zeros(count // cols, cols, device=device, dtype=dtype)
        y = mk.scaled_masked_softmax(scores, dropout_p=0.5)
        assert torch.equal(y.cpu().flatten() != 0, expected != 0)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9, 0.99999])
def test_the_keep_rate_and_scale(device, p):
    x = torch.ones(256, 1024, device=device)
    y = mk.bias_dropout_add(x, None, torch.zeros_like(x), p)
    rate = round(p * 2**16) / 2**16
    assert abs((y == 0).float().mean() - rate) < 5 * (rate * (1 - rate) / x.numel()) ** 0.5
    assert y.any()
    assert_rounds_to(y[y != 0], 1 / (1 - rate))


@pytest.mark.parametrize("p", [1e-6, 0.1, 0.9999, 0.99999, 0.9999999])
def test_the_mean_over_all_bits_is_kept(p):
    kept_share = (torch.arange(2**16) >= dropout._threshold(p)).double().mean()
    assert kept_share * dropout._keep_scale(p) == pytest.approx(1, abs=1e-12)


def test_everything_or_nothing_is_dropped(device):
    x, residual = torch.randn(2, 4, 64, device=device)
    assert torch.equal(mk.bias_dropout_add(x, None, residual, 1.0), residual)
    state = torch.get_rng_state()
    assert torch.equal(mk.bias_dropout_add(x, None, residual, 0.5, training=False), x + residual)
    assert torch.equal(mk.bias_dropout_add(x, None, residual, 0.0), x + residual)
    assert torch.equal(torch.get_rng_state(), state)


def test_rows_columns_calls_and_ranks_are_independent(device):
    torch.manual_seed(1234)
    first, second = kept(device), kept(device)
    torch.manual_seed(1235)  # Megatron seeds its ranks with consecutive numbers
    other_rank = kept(device)
    assert_independent(first, second)
    assert_independent(first, other_rank)
    assert_independent(first[1:], first[:-1])
    for distance in (1, 2, 4, 8):
        assert_independent(first[:, distance:], first[:, :-distance])


def test_a_restored_generator_repeats_its_bits(device):
    generators = torch if device.type == "cpu" else getattr(torch, device.type)
    state = generators.get_rng_state()
    first = kept(device)
    generators.set_rng_state(state)
    assert torch.equal(kept(device), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_drops_the_same_elements(device, reentrant):
    def layer(x):
        return mk.bias_dropout_add(mk.scaled_masked_softmax(x, dropout_p=0.3), None, x, 0.3)

    x, dy = torch.randn(2, 6, 37, device=device)
    gradients = []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(5)
        leaf = x.clone().requires_grad_()
        run(leaf).backward(dy)
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)
