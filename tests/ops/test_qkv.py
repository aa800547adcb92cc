import pytest
import torch
from op_checks import BF16, FP32, assert_accurate, assert_rounds_to, case, quick_builds

import megatron_kernels as mk
from megatron_kernels.ops import launch_counts


def exact_split(qkv, queries, cos, sin, *weights):
    q, k, v = qkv.unflatten(-1, (queries + 2, -1)).split([queries, 1, 1], -2)
    heads = [q.flatten(-3, -2), k.squeeze(-2)]
    for index, weight in enumerate(weights):
        heads[index] = torch.nn.functional.rms_norm(heads[index], weight.shape, 1 + weight, 1e-3)

    def rotate(x):
        a, b = x[..., : cos.shape[-1]].chunk(2, -1)
        turned = torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin
        return torch.cat([turned, x[..., cos.shape[-1] :]], -1)

    return *map(rotate, heads), v.squeeze(-2)


@quick_builds
@pytest.mark.parametrize(("normed", "copies"), [(True, True), (True, False), (False, False)])
@pytest.mark.parametrize(
    ("queries", "features", "rotated", "dtype"),
    [
        (1, 128, 128, BF16),
        (9, 128, 32, BF16),
        (2, 96, 48, BF16),
        (3, 37, 10, FP32),
        (2, 40, 12, FP32),
    ],
)
def test_groups_and_partial_rotation(device, queries, features, rotated, dtype, normed, copies):
    qkv = torch.randn(5, 2, 3, (queries + 2) * features).to(dtype)
    weights = list((torch.randn(2, features) / 4).to(dtype)) if normed else []
    cos, sin = torch.randn(2, 5, 1, 1, rotated)
    ours = [t.to(device, copy=True).requires_grad_() for t in (qkv, *weights)]
    wide = [t.double().requires_grad_() for t in (qkv, *weights)]
    tables = cos.to(device), sin.to(device)
    options = {"eps": 1e-3, "zero_centered": True, "copy_values": copies}
    actual = mk.split_qkv(ours[0], queries, *tables, *ours[1:], **options)
    assert (actual[2]._base is not ours[0]) == copies
    exact = exact_split(wide[0], queries, cos.double(), sin.double(), *wide[1:])
    assert (
        any(t is not None and t.shape == qkv.shape for t in actual[0].grad_fn.saved_tensors)
        == normed
    )

    # Attention returns its gradients with the heads before the positions.
    grads = [torch.randn(y.transpose(0, 2).shape).to(dtype).transpose(0, 2) for y in actual]
    actual += torch.autograd.grad(actual, ours, [g.to(device) for g in grads])
    exact += torch.autograd.grad(exact, wide, [g.double() for g in grads])
    for result, truth in zip(actual, exact, strict=True):
        assert_rounds_to(result, truth.detach())
    assert launch_counts.total() in (0, 2)


@quick_builds
@pytest.mark.parametrize("features", [64, 256])
def test_the_other_head_sizes_with_several_trips(device, features):
    assert_accurate(case("split_qkv", (23, 3, 4, features), BF16), device)


@quick_builds
def test_an_unused_result_has_no_gradient(device):
    qkv = torch.randn(2, 3 * 128, device=device, dtype=BF16, requires_grad=True)
    table = torch.ones(128, device=device)
    mk.split_qkv(qkv, 1, table, table)[2].sum().backward()
    assert torch.equal(qkv.grad.cpu(), (torch.arange(384) >= 256).to(BF16).expand(2, -1))


def test_bad_arguments():
    qkv, row = torch.zeros(2, 24), torch.ones(8)
    with pytest.raises(ValueError, match="multiple of queries_per_group"):
        mk.split_qkv(qkv, 3, row, row)
    with pytest.raises(ValueError, match="both be given"):
        mk.split_qkv(qkv, 1, row, row, row)
    with pytest.raises(ValueError, match="the 4 features of a head of qkv"):
        mk.split_qkv(qkv, 4, row, row)
