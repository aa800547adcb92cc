import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from op_checks import BF16, FP32, assert_accurate, case, one_kernel_backend, quick_builds
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import megatron_kernels as mk
from megatron_kernels.ops import launch_counts, products
from megatron_kernels.ops.linear_cross_entropy import chunk_words

on_the_cpu = pytest.mark.backends("cuda-emulated")


def layer(tokens, features, words, device, dtype=BF16):
    hidden = torch.randn(tokens, features, device=device).to(dtype)
    weight = (torch.randn(words, features, device=device) / math.sqrt(features)).to(dtype)
    target = torch.randint(words, (tokens,), device=device)
    return hidden.requires_grad_(), weight.requires_grad_(), target


def profiled(work):
    """The operations of its matrix products, and the most bytes that it held at once."""
    products.multiplies_into_fp32(torch.device("cpu"), BF16)  # its one trial is a product too
    with (
        pytest.MonkeyPatch.context() as patch,
        profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_flops=True) as seen,
    ):
        # On a CPU with no bf16 instructions, oneDNN holds each product in fp32 scratch memory.
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        work()
    operations = sum(e.flops for e in seen.events() if e.name in ("aten::mm", "aten::addmm"))
    changes = [e for e in seen.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return operations, max(itertools.accumulate(event.nbytes() for event in changes))


@quick_builds
@pytest.mark.parametrize(("words", "dtype"), [(2049, FP32), (3000, BF16), (12800, BF16)])
def test_several_chunks(device, words, dtype):
    assert_accurate(case("linear_cross_entropy", (1, 2, 5, words), dtype), device)


@quick_builds
def test_targets_outside_the_vocabulary_and_a_chunk_of_padding(device):
    hidden, weight, _ = layer(3, 8, 2049, device, FP32)
    bias = torch.zeros(2049, device=device).index_fill(
        0, torch.arange(1024, device=device), -math.inf
    )
    target = torch.tensor([-100, 2048, 2049], device=device)
    loss = mk.linear_cross_entropy(hidden, weight, target, bias=bias)
    (dhidden,) = torch.autograd.grad(loss.sum(), hidden)
    expected = F.cross_entropy(F.linear(hidden, weight, bias)[1], target[1])
    assert loss[:2].tolist() == pytest.approx([0, expected.item()])
    assert loss[2].isnan()
    assert not dhidden[0].any()
    assert dhidden[1].isfinite().all()


@pytest.fixture
def fp32_products():
    """Gives the CPU the product that torch has only for GPUs."""

    def addmm(total, a, b, out_dtype, *, beta=1, alpha=1, out):
        return torch.addmm(total, a.to(out_dtype), b.to(out_dtype), beta=beta, alpha=alpha, out=out)

    products.multiplies_into_fp32.cache_clear()
    library = torch.library.Library("aten", "IMPL")
    if "dtype_out" in torch.ops.aten.addmm.overloads():
        library.impl("addmm.dtype_out", addmm, "CPU")
    yield
    library._destroy()
    products.multiplies_into_fp32.cache_clear()


@one_kernel_backend
@pytest.mark.parametrize("as_on_a_gpu", [True, False])
def test_chunks_are_as_accurate_as_one_product(device, as_on_a_gpu, request):
    if as_on_a_gpu:
        request.getfixturevalue("fp32_products")
    hidden, weight, target = layer(64, 32, 10240, device)
    weight = (weight.detach() + 0.25).requires_grad_()  # so that the chunks' shares cancel

    def gradients(loss, *inputs):
        return torch.autograd.grad(loss.sum(), inputs)

    wide = [t.detach().cpu().double().requires_grad_() for t in (hidden, weight)]
    exact = gradients(F.cross_entropy(F.linear(*wide), target.cpu(), reduction="none"), *wide)
    whole = gradients(
        mk.vocab_parallel_cross_entropy(F.linear(hidden, weight), target), hidden, weight
    )
    chunked = gradients(mk.linear_cross_entropy(hidden, weight, target), hidden, weight)
    dhidden, dweight = (
        float((ours.cpu() - truth).norm() / (theirs.cpu() - truth).norm())
        for ours, theirs, truth in zip(chunked, whole, exact, strict=True)
    )
    assert dweight <= 1.01
    assert dhidden <= (1.01 if products.multiplies_into_fp32(device, BF16) else 2)


@on_the_cpu
def test_it_needs_under_a_quarter_of_the_logits_and_one_more_product(device):
    """8192 tokens, 4096 features and 131072 words, with every temporary 1024 times smaller."""
    tokens, features, words = 8192 // 128, 4096 // 8, 131072 // 8
    hidden, weight, target = layer(tokens, features, words, device)
    operations, peak = profiled(
        lambda: mk.linear_cross_entropy(hidden, weight, target).mean().backward()
    )
    assert operations == 4 * (2 * tokens * features * words)
    assert launch_counts.total() == 2 * 10
    assert peak - hidden.nbytes - weight.nbytes < tokens * words * BF16.itemsize / 4


@on_the_cpu
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_input_costs_no_product(device, frozen):
    inputs = layer(4, 8, 2048, device)
    inputs[frozen].requires_grad_(False)
    operations, _ = profiled(lambda: mk.linear_cross_entropy(*inputs).sum().backward())
    assert operations == 3 * (2 * 4 * 8 * 2048)
    assert inputs[1 - frozen].grad.any()


@one_kernel_backend
@pytest.mark.parametrize("reentrant", [True, False])
def test_under_checkpointing(device, reentrant):
    hidden, weight, target = layer(4, 8, 2048, device)
    expected = torch.autograd.grad(
        mk.linear_cross_entropy(hidden, weight, target).sum(), (hidden, weight)
    )
    loss = checkpoint(mk.linear_cross_entropy, hidden, weight, target, use_reentrant=reentrant)
    loss.sum().backward()
    assert all(map(torch.equal, (hidden.grad, weight.grad), expected))


def test_prebuilding_multiplies_nothing():
    def dry_step():
        with mk.use_backend("cuda-emulated"), mk.ops.prebuilding():
            mk.linear_cross_entropy(*layer(4, 8, 2048, "cpu")).sum().backward()

    assert profiled(dry_step)[0] == 0


@pytest.mark.parametrize("words", [1, 1024, 1025, 6288, 50257, 131072, 250880])
def test_chunks_are_few(words):
    assert 1 <= math.ceil(words / chunk_words(words)) <= 10
