"""tools/step_counter.py, against counts by hand."""

from pathlib import Path

import pytest
import torch
from op_checks import BF16

import megatron_kernels as mk
from megatron_kernels.attention import masks
from megatron_kernels.ops import products

TOKENS, FEATURES, WORDS = 8192, 1024, 32768
LOGITS = TOKENS * WORDS * 2  # bytes
PRODUCT = 2 * TOKENS * FEATURES * WORDS / 788e12  # seconds

pytestmark = pytest.mark.skipif(
    "dtype_out" not in torch.ops.aten.addmm.overloads(), reason="this torch has no fp32 products"
)


@pytest.fixture
def counter(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    monkeypatch.setattr(products, "multiplies_into_fp32", lambda device, dtype: True)
    import step_counter

    return step_counter.Counter()


def count_linear_loss(counter, **options):
    hidden = torch.empty(TOKENS, FEATURES, dtype=BF16, requires_grad=True)
    weight = torch.empty(WORDS, FEATURES, dtype=BF16, requires_grad=True)
    target = torch.zeros(TOKENS, dtype=torch.int64)
    with counter:
        mk.linear_cross_entropy(hidden, weight, target, **options).sum().backward()
    return sum(tally.seconds for name, tally in counter.tallies.items() if name.endswith("mm"))


def test_the_work_and_the_memory_inside_the_linear_loss_count(counter):
    assert count_linear_loss(counter) == pytest.approx(4 * PRODUCT)
    for way, passes in (("forward", 1), ("backward", 2)):
        tally = counter.tallies[f"megatron_kernels::cross_entropy_{way}"]
        assert tally.launches == 10
        assert tally.bytes == pytest.approx(passes * LOGITS, rel=0.01)
    inputs, chunk, fp32_sum = (
        (TOKENS + WORDS) * FEATURES * 2,
        TOKENS * 3328 * 2,
        TOKENS * FEATURES * 4,
    )
    assert counter.peak_bytes == pytest.approx(2 * inputs + chunk + fp32_sum, rel=0.01)


def test_a_promise_saves_a_product_and_adds_one_pass_over_main_grad(counter):
    main_grad = torch.empty(WORDS, FEATURES)
    seconds = count_linear_loss(counter, token_weights=torch.ones(TOKENS), main_grad=main_grad)
    assert seconds == pytest.approx(3 * PRODUCT)
    assert counter.tallies["aten::addcmul_"].bytes == pytest.approx(3 * main_grad.nbytes)


def test_an_out_tensor_is_read_only_if_it_is_also_an_input(counter):
    a, b, c = (torch.empty(512, 512) for _ in range(3))
    with counter:
        torch.mul(a, b, out=c)
        torch.addmm(c, a, b, out=c)
    assert counter.tallies["aten::mul"].bytes == 3 * a.nbytes
    assert counter.tallies["aten::addmm"].bytes == 4 * a.nbytes


def test_a_mask_that_was_never_computed_counts_as_causal(counter):
    with counter:
        mask = torch.ones(1, 1, 512, 512).tril() < 0.5
        assert masks.of_causal_layer(mask, 512, 512) == masks.Sight()


def moved(counter):
    return sum(tally.bytes for tally in counter.tallies.values())


def test_an_indexed_sum_reads_and_writes_its_total_for_each_row(counter):
    tokens, index = torch.empty(512, 256, requires_grad=True), torch.arange(8 * 512) % 512
    gradient = torch.empty_like(tokens)
    with counter:  # as in core's permute and unpermute
        rows = tokens.index_select(0, index)
        total = torch.zeros(512, 256).scatter_add_(0, index[:, None].expand(-1, 256), rows)
        torch.autograd.grad(total, tokens, gradient)
    # Each way: a gather of the rows, zeros, and a sum that reads its index and the rows.
    assert moved(counter) == 2 * (2 * rows.nbytes + tokens.nbytes + index.nbytes + 3 * rows.nbytes)


def test_the_split_moves_only_the_gradient_of_values_that_it_leaves(counter):
    qkv, row = torch.empty(4096, 1, (2 + 2) * 128, requires_grad=True), torch.ones(128)
    with counter:
        q, k, v = heads = mk.split_qkv(qkv, 2, row, row, row, row, copy_values=False)
        assert moved(counter) == 2 * (q.nbytes + k.nbytes) + 4 * row.nbytes
        counter.restart()
        torch.autograd.grad(heads, qkv, heads)
    assert moved(counter) == 3 * (q.nbytes + k.nbytes) + 2 * v.nbytes + 6 * row.nbytes


def test_a_gradient_over_the_logits_takes_no_memory_and_two_passes(counter):
    target = torch.zeros(TOKENS, dtype=torch.int64)
    with counter:
        logits = torch.empty(TOKENS, WORDS, dtype=BF16, requires_grad=True)
        loss = mk.vocab_parallel_cross_entropy(logits, target, overwrite_logits=True)
        torch.autograd.grad(loss.sum(), logits)
    assert counter.peak_bytes == pytest.approx(LOGITS, rel=0.01)
    assert moved(counter) == pytest.approx(3 * LOGITS, rel=0.01)
