import pytest
import torch
import torch.nn.functional as F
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


def affine(cols, device):
    return [fill(cols, device=device, requires_grad=True) for fill in (torch.ones, torch.zeros)]


@on_64_lanes
@pytest.mark.parametrize("cols", [64, 128, 256, 512])
def test_the_whole_wave_is_reduced(device, cols):
    x = torch.zeros(65, cols, device=device)
    x[:, cols // 2 :] = 2
    weight, bias = affine(cols, device)
    y = mk.layer_norm(x, cols, weight, bias)
    y.backward(torch.ones_like(y))
    unit = (x[0].cpu().double() - 1) / (1 + 1e-5) ** 0.5
    assert_rounds_to(y, unit)
    assert_rounds_to(weight.grad, 65 * unit)
    assert bias.grad.tolist() == [65] * cols


def test_the_variance_does_not_cancel(device):
    y = mk.layer_norm(torch.arange(40000.0, 40004, device=device), 4)
    assert_rounds_to(y, torch.tensor([-1.5, -0.5, 0.5, 1.5]).double() / (1.25 + 1e-5) ** 0.5)


@pytest.mark.parametrize(("dtype", "cols"), [(FP32, 37), (FP32, 120), (BF16, 2040)])
def test_a_large_constant_row_is_zero(device, dtype, cols):
    x = torch.linspace(1e3, 6e4, 50, device=device).to(dtype)[:, None].repeat(1, cols)
    assert mk.layer_norm(x, cols).abs().max() < 1e-6


@quick_builds
@pytest.mark.parametrize(
    ("x", "weight"),
    [(BF16, FP32), (FP32, BF16), (FP16, BF16), *map(swept, [BF16, FP16, FP32], [FP16, FP32, FP16])],
    ids=str,
)
@pytest.mark.parametrize("name", ["layer_norm", swept("rms_norm")])
def test_mixed_dtypes(device, name, x, weight):
    mixed = case(name, (1, 2, 5, 64), (x, weight, x))
    assert_accurate(mixed, device)
    inputs = mixed.workload.inputs(mixed.maker(device))
    with torch.autocast(device.type, dtype=BF16):
        y = getattr(mk, name)(inputs["x"], 64, inputs["weight"])
    y.sum().backward()
    assert (y.dtype, inputs["x"].grad.dtype, inputs["weight"].grad.dtype) == (x, x, weight)


@quick_builds
@pytest.mark.parametrize("name", ["layer_norm", "layer_norm_from_output"])
@pytest.mark.parametrize("dtypes", [(FP32, BF16, BF16), (FP16, FP16, FP32)], ids=str)
def test_out_dtype(device, name, dtypes):
    mixed = case(name, (1, 2, 5, 64), dtypes)
    assert mixed.forward(mixed.workload.inputs(mixed.maker(device)))[0].dtype == dtypes[2]
    assert_accurate(mixed, device)


def test_weight_and_bias_may_differ_in_dtype(device):
    x = torch.randn(3, 64, device=device)
    weight = torch.randn(64, device=device, dtype=BF16, requires_grad=True)
    bias = torch.randn(64, device=device, dtype=FP16, requires_grad=True)
    y = mk.layer_norm(x, 64, weight, bias)
    y.sum().backward()
    exact = F.layer_norm(x.cpu().double(), (64,), weight.cpu().double(), bias.cpu().double())
    assert_rounds_to(y, exact.detach())
    assert (weight.grad.dtype, bias.grad.dtype) == (BF16, FP16)


def test_the_bits_repeat_when_a_block_takes_many_rows(device):
    x = torch.randn(101, 2048, device=device) + 10 * torch.arange(101, device=device)[:, None]
    inputs, dy = [x.requires_grad_(), *affine(2048, device)], torch.randn_like(x)
    runs = []
    for _ in range(4):
        y = mk.layer_norm(x, 2048, *inputs[1:])
        runs.append([y, *torch.autograd.grad(y, inputs, dy)])
    assert all(all(map(torch.equal, runs[0], run)) for run in runs)
    assert_rounds_to(runs[0][0], F.layer_norm(x.detach().cpu().double(), (2048,)))


def test_more_rows_than_a_grid_axis(device):
    y = mk.layer_norm(torch.arange(3.0, device=device).repeat(65537, 1), 3)
    exact = torch.tensor([-1.0, 0, 1]).double() / (2 / 3 + 1e-5) ** 0.5
    assert (y.cpu() - exact).abs().max() < 1e-6


@pytest.mark.parametrize("cols", [1, 7, 8193, 12288, 65537])
def test_no_width_cap(device, cols):
    assert_accurate(case("layer_norm", (1, 1, 3, cols), FP32), device)


@pytest.mark.parametrize("given", ["", "weight", "bias", "weight bias"])
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_parameters_are_optional_and_may_have_several_axes(device, given, memory_efficient):
    x, dy = torch.randn(2, 5, 4, 16, device=device)
    parameters = {name: torch.rand(4, 16, device=device) + 0.5 for name in given.split()}
    ours = {name: t.requires_grad_() for name, t in {"x": x, **parameters}.items()}
    exact = {name: t.detach().cpu().double().requires_grad_() for name, t in ours.items()}
    y = mk.layer_norm(**ours, normalized_shape=[4, 16], memory_efficient=memory_efficient)
    exact_y = F.layer_norm(exact["x"], (4, 16), exact.get("weight"), exact.get("bias"))
    y.backward(dy)
    exact_y.backward(dy.cpu().double())
    assert_rounds_to(y, exact_y.detach())
    for name in ours:
        assert_rounds_to(ours[name].grad, exact[name].grad)


@quick_builds
def test_one_is_added_to_a_zero_centered_weight_in_fp32(device):
    x = torch.randn(3, 64, device=device)
    weight = torch.full((64,), 2**-10, dtype=BF16, device=device)  # lost in bf16's 1 + weight
    exact = F.rms_norm(x.cpu().double(), (64,), eps=1e-5) * (1 + 2**-10)
    assert_rounds_to(mk.rms_norm(x, 64, weight, 1e-5, zero_centered=True), exact)


def test_rms_norm_has_the_default_eps_of_torch(device):
    x = torch.randn(3, 64, device=device) * 1e-4
    exact = F.rms_norm(x.cpu().double(), (64,), eps=torch.finfo(FP32).eps)
    assert_rounds_to(mk.rms_norm(x, 64), exact)


def test_memory_efficient_keeps_no_input_and_survives_a_zero_weight(device):
    x = torch.randn(5, 64, device=device, requires_grad=True)
    weight, bias = torch.randn(2, 64, device=device)
    weight[::2] = 0
    y = mk.layer_norm(x, 64, weight.requires_grad_(), bias, memory_efficient=True)
    assert not any(t is x for t in y.grad_fn.saved_tensors)
    y.backward(torch.randn_like(y))
    assert x.grad.isfinite().all()
    assert weight.grad.isfinite().all()
