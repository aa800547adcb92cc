import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from op_checks import BF16, FP16, FP32, assert_accurate, case, one_kernel_backend, quick_builds
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import megatron_kernels as mk
from megatron_kernels.checks.accuracy import rounding_floor, row_error
from megatron_kernels.ops import launch_counts, products
from megatron_kernels.ops.word_chunks import chunk_size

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


def check_promise(device, dtype, promised, dloss, adds, features=16, words=24):
    """Holds the results to fp64, and returns how many promises were broken."""
    hidden, weight, target = layer(len(dloss), features, words, device, dtype)
    target[1] = -100

    def eager(dtype):
        inputs = [t.detach().cpu().to(dtype).requires_grad_() for t in (hidden, weight)]
        logits = F.linear(*inputs).to(torch.promote_types(dtype, FP32))
        logits = 4 * torch.tanh(logits / 4)
        loss = F.cross_entropy(logits, target.cpu(), reduction="none", label_smoothing=0.1)
        loss = loss + 0.01 * logits.logsumexp(-1).square() * (target.cpu() >= 0)
        return loss.detach(), *torch.autograd.grad(loss, inputs, dloss.to(loss.dtype))

    exact = eager(torch.float64)
    before = torch.randn(weight.shape) * float(exact[2].abs().mean())
    main_grad, broken = before.to(device, copy=True), torch.tensor(0, device=device)
    options = {"z_loss": 0.01, "soft_cap": 4.0, "main_grad": main_grad if adds else None}
    if promised is not None:
        options |= {"token_weights": promised.to(device), "broken_promises": broken}
    loss = mk.linear_cross_entropy(hidden, weight, target, 0.1, **options)
    assert torch.equal(main_grad.cpu(), before)
    loss.backward(dloss.to(device))
    assert (weight.grad is None) == adds
    actual = loss.detach(), hidden.grad, main_grad.cpu() - before if adds else weight.grad
    for ours, theirs, truth in zip(actual, eager(dtype), exact, strict=True):
        assert row_error(ours, truth) <= max(2 * row_error(theirs, truth), rounding_floor(dtype))
    return int(broken)


MASK = torch.arange(11) % 3 > 0
SLOPE = torch.linspace(-2, 1, 11)
PROMISES = {  # the weights, the gradient that arrives, and whether that breaks the promise
    "none": (None, SLOPE, 0),
    "a mask": (MASK, MASK * 1024.0 / 7, 0),
    "any weights": (SLOPE * 1e30, SLOPE / -3, 0),
    "no gradient": (MASK, torch.zeros(11), 0),
    "all masked": (torch.zeros(11), torch.zeros(11), 0),
    "only an ignored token differs": (torch.arange(11) != 1, torch.ones(11), 0),
    "another mask": (MASK, torch.ones(11), 1),
    "one token slightly off": (MASK, MASK * (1 + 1e-5 * (SLOPE == 1)), 1),
    "zeros promised": (torch.zeros(11), SLOPE, 1),
    "nonsense promised": (SLOPE / MASK, SLOPE, 1),
}


@pytest.mark.parametrize("name", PROMISES)
def test_the_gradients_are_right_whatever_was_promised(device, name):
    promised, dloss, breaks = PROMISES[name]
    for dtype, adds in itertools.product((BF16, FP32), (False, True)):
        assert check_promise(device, dtype, promised, dloss, adds) == breaks


@quick_builds
@pytest.mark.parametrize("as_on_a_gpu", [True, False])
@pytest.mark.parametrize("breaks", [0, 1])
def test_several_chunks_of_tokens(device, breaks, as_on_a_gpu, request):
    if as_on_a_gpu:
        request.getfixturevalue("fp32_products")
    mask = torch.rand(1030) < 0.8
    assert check_promise(device, BF16, mask, mask + 0.5 * breaks, True, 13, 8) == breaks


@one_kernel_backend
def test_fp16_has_the_loss_scale_in_the_logits_gradient(device):
    assert check_promise(device, FP16, MASK, MASK * 2.0**12, adds=True) == 0
    assert not any("redo" in kernel for _, kernel in launch_counts)


@on_the_cpu
@pytest.mark.parametrize(("frozen", "count"), [((), 3), ((0,), 2), ((1,), 2), ((0, 1), 1)])
def test_a_promise_saves_a_product(device, frozen, count):
    inputs, main_grad = layer(4, 8, 2048, device), torch.zeros(2048, 8)
    for index in frozen:
        inputs[index].requires_grad_(False)

    def step():
        loss = mk.linear_cross_entropy(*inputs, token_weights=torch.ones(4), main_grad=main_grad)
        (loss * torch.ones((), requires_grad=True)).mean().backward()

    assert profiled(step)[0] == count * (2 * 4 * 8 * 2048)
    assert main_grad.any() == (1 not in frozen)


@on_the_cpu
@pytest.mark.parametrize("how", ["plain", "promised", "compiled"])
def test_two_losses_in_flight_share_main_grad(device, how):
    """As the heads of multi-token prediction do."""
    hidden, weight, target = layer(4, 8, 2048, device, FP32)
    main_grad, promised = torch.zeros(2048, 8), None if how == "plain" else torch.ones(4)

    def both(**options):
        first = mk.linear_cross_entropy(hidden, weight, target, **options)
        return first.sum() + mk.linear_cross_entropy(2 * hidden, weight, target, **options).mean()

    (expected,) = torch.autograd.grad(both(), weight)
    step = torch.compile(both, backend="aot_eager", fullgraph=True) if how == "compiled" else both
    step(main_grad=main_grad, token_weights=promised).backward()
    assert row_error(main_grad, expected.double()) <= rounding_floor(FP32)


def test_a_promise_waits_for_nothing():
    """A meta tensor has no value to wait for."""
    hidden, weight, target = layer(4, 8, 24, "meta", FP32)
    counter = torch.zeros((), dtype=torch.int64, device="meta")
    loss = mk.linear_cross_entropy(
        hidden, weight, target, token_weights=target, broken_promises=counter
    )
    loss.sum().backward()
    assert weight.grad.shape == weight.shape


@pytest.mark.parametrize("promised", [None, torch.ones(4)])
def test_prebuilding_multiplies_nothing(promised):
    options = {"main_grad": torch.zeros(2048, 8), "token_weights": promised}

    def dry_step():
        with mk.use_backend("cuda-emulated"), mk.ops.prebuilding():
            mk.linear_cross_entropy(*layer(4, 8, 2048, "cpu"), **options).sum().backward()

    assert profiled(dry_step)[0] == 0
    assert not options["main_grad"].any()


@pytest.mark.parametrize("words", [1, 1024, 1025, 6288, 50257, 131072, 250880])
def test_chunks_are_few(words):
    assert 1 <= math.ceil(words / chunk_size(words)) <= 10
