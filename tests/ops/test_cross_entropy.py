import datetime
import math
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed import launching
from op_checks import BF16, assert_accurate, assert_rounds_to, case, quick_builds, relayout
from torch.distributed._tensor import DTensor
from torch.distributed.device_mesh import init_device_mesh

import megatron_kernels as mk
from megatron_kernels.ops import launch_counts

cross_entropy = mk.vocab_parallel_cross_entropy


def test_a_real_vocabulary(device):
    assert_accurate(case("cross_entropy", (1, 2, 3, 50304), BF16), device)


def test_only_the_logits_and_row_statistics_are_saved(device):
    logits = torch.randn(4, 2048, device=device, dtype=BF16, requires_grad=True)
    loss = cross_entropy(logits, torch.arange(4, device=device))
    assert loss.dtype == torch.float32
    assert sum(t.numel() for t in loss.grad_fn.saved_tensors if t is not logits) == 4 * (3 + 1)


def test_targets_outside_the_vocabulary(device):
    logits = torch.zeros(4, 37, device=device, requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([-100, 36, 37, 2**40], device=device), 0.1)
    loss.backward(torch.ones_like(loss))
    assert_rounds_to(loss[:2], [0, math.log(37)])
    assert not logits.grad[0].any()
    assert loss[2:].isnan().all()
    assert logits.grad[2:].isnan().all()


def test_extreme_logits(device):
    logits = torch.full((3, 37), -math.inf, device=device)
    logits[:, 3], logits[:, 30] = 1e4, 1e4
    logits[1, 9], logits[2, 9] = math.inf, math.nan
    loss = cross_entropy(logits, torch.full((3,), 3, dtype=torch.int32, device=device))
    assert_rounds_to(loss[:1], math.log(2))
    assert not loss[1:].isfinite().any()


def exact_loss(logits, target, smoothing, z_loss=0.0, soft_cap=None):
    logits = logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)
    loss = F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)
    return loss + z_loss * logits.logsumexp(-1).square() * (target >= 0)


@quick_builds
@pytest.mark.parametrize(
    "options", [{"z_loss": 0.1}, {"soft_cap": 0.5}, {"soft_cap": 4}, {"soft_cap": 1e6}], ids=str
)
def test_z_loss_and_soft_cap(device, options):
    logits, target = 2 * torch.randn(4, 37), torch.tensor([0, 36, -100, 7])
    ours, whole = logits.to(device, copy=True).requires_grad_(), logits.double().requires_grad_()
    loss = cross_entropy(ours, target.to(device), 0.1, **options)
    exact = exact_loss(whole, target, 0.1, **options)
    (loss.sum() + exact.sum().float()).backward()
    assert_rounds_to(loss, exact.detach())
    assert (ours.grad.cpu() - whole.grad).abs().max() <= 16 * torch.finfo(torch.float32).eps
    assert not ours.grad[2].any()


@quick_builds
def test_the_soft_cap_holds_infinities_and_keeps_nan(device):
    logits = torch.tensor([[math.inf, -math.inf, 1e30], [0, math.nan, 0]], device=device)
    loss = cross_entropy(logits.requires_grad_(), torch.ones(2, device=device).long(), soft_cap=30)
    loss.sum().backward()
    assert_rounds_to(loss[:1], 60 + math.log(2))
    assert not logits.grad[0].any()
    assert loss[1].isnan()


def check_own_z_loss(device, soft_cap, linear, uses_loss=True, group=None):
    """A z-loss that the caller builds from the logsumexp, on ignored targets too."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    hidden, weight = torch.randn(6, 16), torch.randn(4096, 16) / 4
    target, dloss = torch.tensor([0, 2047, 2048, 4095, -100, -100]), torch.randn(6) * uses_loss
    coefficients = torch.tensor([0.1, 0, -0.1, 0.05, 0.1, 0])

    whole = [t.double().requires_grad_() for t in (hidden, weight)]
    logits = F.linear(*whole)
    exact = (logits if soft_cap is None else soft_cap * (logits / soft_cap).tanh()).logsumexp(-1)
    total = exact_loss(logits, target, 0.1, 0, soft_cap) * dloss + coefficients * exact.square()
    dhidden, dweight, dlogits = torch.autograd.grad(total.sum(), [*whole, logits])

    if linear:
        own, function = [hidden, weight.chunk(ranks)[rank]], mk.linear_cross_entropy
        expected = [dhidden, dweight.chunk(ranks)[rank]]
    else:
        own, function = [logits.detach().float().chunk(ranks, -1)[rank]], cross_entropy
        expected = [dlogits.chunk(ranks, -1)[rank]]
    own = [t.to(device).requires_grad_() for t in own]
    options = {"group": group, "soft_cap": soft_cap, "return_logsumexp": True}
    loss, logsumexp = function(*own, target.to(device), 0.1, **options)
    total = coefficients * logsumexp.cpu().square() + (loss.cpu() * dloss if uses_loss else 0)
    assert logsumexp.dtype == torch.float32
    assert_rounds_to(logsumexp, exact.detach())
    for ours, theirs in zip(torch.autograd.grad(total.sum(), own), expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.float(), rtol=0, atol=4e-6)
        assert not ours.cpu()[theirs == 0].any()


@quick_builds
@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(("soft_cap", "uses_loss"), [(None, True), (5.0, True), (None, False)])
def test_a_z_loss_from_the_logsumexp(device, linear, soft_cap, uses_loss):
    check_own_z_loss(device, soft_cap, linear, uses_loss)
    assert launch_counts.total() in (0, 2 * (4 if linear else 1))  # one each way for each chunk


def check_linear_shard(rank):
    hidden, weight, bias = torch.randn(6, 16), torch.randn(4096, 16) / 4, torch.randn(4096)
    target, dloss = torch.tensor([0, 2047, 2048, 4095, -100, 1024]), torch.randn(6)
    options = {"z_loss": 0.01, "soft_cap": 5.0}
    whole = [t.double().requires_grad_() for t in (hidden, weight, bias)]
    exact = exact_loss(F.linear(*whole), target, 0.1, **options)
    dhidden, dweight, dbias = torch.autograd.grad(exact, whole, dloss.double())

    def sharded(reduces, x, w, b):
        more = {"bias": b, "group": dist.group.WORLD, "reduce_hidden_gradient": reduces}
        return mk.linear_cross_entropy(x, w, target, 0.1, **more, **options)

    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True)
    own = [t.requires_grad_() for t in (hidden, weight.chunk(2)[rank], bias.chunk(2)[rank])]
    for function, reduces in ((sharded, True), (sharded, False), (compiled, True)):
        loss = function(reduces, *own)
        gradients = torch.autograd.grad(loss, own, dloss)
        if not reduces:
            dist.all_reduce(gradients[0])
        assert_rounds_to(loss, exact.detach())
        expected = (dhidden, dweight.chunk(2)[rank], dbias.chunk(2)[rank])
        for ours, theirs in zip(gradients, expected, strict=True):
            torch.testing.assert_close(ours, theirs.float(), rtol=0, atol=4e-6)

    unbiased = exact_loss(F.linear(*whole[:2]), target, 0.1, **options)
    dhidden, dweight = torch.autograd.grad(unbiased, whole[:2], dloss.double())
    for promised in (3 * dloss, torch.ones(6)):
        more = {"group": dist.group.WORLD, "token_weights": promised}
        loss = mk.linear_cross_entropy(*own[:2], target, 0.1, **more, **options)
        gradients = torch.autograd.grad(loss, own[:2], dloss)
        assert_rounds_to(loss, unbiased.detach())
        for ours, theirs in zip(gradients, (dhidden, dweight.chunk(2)[rank]), strict=True):
            torch.testing.assert_close(ours, theirs.float(), rtol=0, atol=4e-6)

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        sharded(True, *own)
        with mk.ops.prebuilding():
            sharded(True, *own).sum().backward()
    assert all_reduce.call_count == 1


def run_shard():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    rank = dist.get_rank()
    torch.manual_seed(0)
    logits, dloss = (3 * torch.randn(6, 4096)).to(BF16), torch.randn(6)
    target = torch.tensor([0, 2047, 2048, 4095, -100, 7])
    for backend in ("torch", "cuda-emulated"):
        for smoothing, options in ((0.1, {}), (0.0, {}), (0.1, {"z_loss": 0.01, "soft_cap": 9})):
            given = logits.clone()
            if not smoothing:
                given[5, 2048:] = -math.inf  # a shard that is all padding
            whole = given.double().requires_grad_()
            exact = exact_loss(whole, target, smoothing, **options)
            exact.backward(dloss.double())
            shard = given.chunk(2, -1)[rank].requires_grad_()
            with mk.use_backend(backend):
                more = {"group": dist.group.WORLD, "overwrite_logits": bool(options)}
                loss = cross_entropy(shard.clone(), target, smoothing, **more, **options)
                loss.backward(dloss)
            assert_rounds_to(loss, exact.detach())
            assert_rounds_to(shard.grad, whole.grad.chunk(2, -1)[rank])
    assert launch_counts["cuda-emulated", "cross_entropy_backward"] == 3
    for backend in ("torch", "cuda-emulated"):
        with mk.use_backend(backend):
            check_linear_shard(rank)
            for linear in (False, True):
                check_own_z_loss("cpu", None, linear, group=dist.group.WORLD)
    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(NotImplementedError, match="sharding strategy"):
        cross_entropy(*(DTensor.from_local(t, mesh) for t in (logits, target)))
    dist.destroy_process_group()


def test_two_shards_equal_the_whole():
    command = [*launching.launcher("forked", 2), "ops.test_cross_entropy"]
    launching.run(command, PYTHONPATH=f"{launching.ROOT}:{launching.ROOT}/tests")


def loss_of_made_logits(x, target, seed=None, **options):
    """Returns a copy of `x`, in a layout that `seed` picks, and a total of both its results."""
    logits = x.clone() if seed is None else relayout(x, random.Random(seed))
    loss, logsumexp = cross_entropy(logits, target, 0.1, return_logsumexp=True, **options)
    return logits, loss.sum() + logsumexp.square().sum() / 8


@quick_builds
@pytest.mark.skipif(torch.__version__ < "2.5", reason="it cannot say whether a graph is kept")
@pytest.mark.parametrize("width", [37, 2048])
def test_the_gradient_may_overwrite_the_logits(device, width):
    x, target = torch.randn(4, width).to(device, BF16), torch.tensor([0, 36, -100, 7]).to(device)
    overwritten = set()
    for seed in range(12):
        options = {"seed": seed, "z_loss": 0.01, "soft_cap": 9}
        given, total = loss_of_made_logits(x.requires_grad_(), target, **options)
        (expected,) = torch.autograd.grad(total, given)
        assert torch.equal(given, x)
        logits, total = loss_of_made_logits(x, target, overwrite_logits=True, **options)
        (gradient,) = torch.autograd.grad(total, logits)
        assert torch.equal(gradient, expected)
        assert (gradient.data_ptr() == logits.data_ptr()) == logits.is_contiguous()
        overwritten.add(logits.is_contiguous())
    assert overwritten == {False, True}


@pytest.mark.backends("torch")
def test_logits_that_may_be_needed_again_are_not_overwritten(device):
    x, target = torch.randn(4, 37, requires_grad=True), torch.tensor([0, 36, -100, 7])
    (expected,) = torch.autograd.grad(loss_of_made_logits(x, target)[1], x)
    # With hooks on saved tensors, autograd would not notice an edit.
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        _, total = loss_of_made_logits(x, target, overwrite_logits=True)
    for again in (True, True, False):
        assert torch.equal(torch.autograd.grad(total, x, retain_graph=again)[0], expected)

    _, total = loss_of_made_logits(x, target, overwrite_logits=True)
    (gradient,) = torch.autograd.grad(total, x, create_graph=True, retain_graph=False)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


@quick_builds
@pytest.mark.skipif(torch.__version__ < "2.5", reason="it cannot say whether a graph is kept")
def test_an_op_that_saved_overwritten_logits_raises(device):
    logits = torch.randn(4, 37, device=device, dtype=BF16, requires_grad=True).tanh()
    target = torch.arange(4, device=device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(logits, target, overwrite_logits=True).sum().backward()


@pytest.mark.backends("torch")
def test_compiled_code_leaves_the_logits_alone(device):
    x, target = torch.randn(4, 37, requires_grad=True), torch.arange(4)
    compiled = torch.compile(cross_entropy, backend="aot_eager", fullgraph=True)
    compiled(logits := x.clone(), target, overwrite_logits=True).sum().backward()
    assert torch.equal(logits, x)
    assert torch.equal(x.grad, *torch.autograd.grad(cross_entropy(x, target).sum(), x))


if __name__ == "__main__":
    run_shard()
