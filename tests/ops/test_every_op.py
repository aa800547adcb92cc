"""What all ops have in common."""

import dataclasses
import random
import re

import pytest
import torch
from op_checks import (
    BF16,
    DISTINCT,
    FP16,
    FP32,
    FULLEST,
    assert_accurate,
    case,
    on_64_lanes,
    on_every_vendor,
    quick_builds,
    relayout,
    swept,
)

import megatron_kernels as mk
from megatron_kernels import settings
from megatron_kernels.backends import schedules
from megatron_kernels.checks import cases
from megatron_kernels.checks.workloads import WORKLOADS

every_workload = pytest.mark.parametrize("name", DISTINCT)


@on_every_vendor
@pytest.mark.parametrize("name", FULLEST)
def test_at_a_model_width(device, name):
    assert_accurate(case(name, (2, 2, 9, WORKLOADS[name].model_width), BF16), device)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in FULLEST])
def test_the_variants_of_an_op(device, name):
    test_at_a_model_width(device, name)


@every_workload
def test_at_an_odd_width(device, name):
    assert_accurate(case(name, (2, 3, 37, 37), FP32), device)


@on_every_vendor
@pytest.mark.parametrize("name", ["causal_softmax_dropout", "layer_norm"])
def test_at_an_odd_width_over_several_warps(device, name):
    assert_accurate(case(name, (1, 2, 5, 1501), FP16), device)


@quick_builds
@every_workload
def test_at_a_width_that_is_streamed(device, name):
    assert_accurate(case(name, (1, 1, 3, 40001), FP32), device)


@on_every_vendor
@pytest.mark.backends("sycl-cpu")
@pytest.mark.parametrize("name", [swept("causal_softmax_dropout"), "layer_norm"])
def test_sub_groups_of_32(device, name, monkeypatch, fresh_instances):
    monkeypatch.setenv(settings.SUB_GROUP, "32")
    assert mk.backend_for(device).target(device).lanes == 32
    assert_accurate(case(name, (2, 2, 9, 2048), BF16), device)


@pytest.mark.sweep
@pytest.mark.backends("cuda-emulated", "hip-emulated", "gpu")
@pytest.mark.parametrize(
    "name",
    [
        "causal_softmax",
        "masked_softmax",
        "causal_softmax_dropout",
        "layer_norm",
        "rms_norm_from_output",
        "bias_dropout_add_layer_norm",
    ],
)
def test_every_schedule(device, name):
    backend = mk.backend_for(device)
    for cols in schedules.widths(backend.target(device)):
        assert_accurate(case(name, (1, 1, 13, cols), BF16), device)


@quick_builds
@every_workload
@pytest.mark.parametrize("dtype", [FP32, swept(FP16)], ids=str)
def test_any_shape_and_strides(device, name, dtype):
    rng = random.Random(name)
    for seed in range(12):
        cols = rng.choice([rng.randint(3, 100), 8 * rng.randint(1, 16)])
        shape = (rng.randint(1, 3), rng.randint(1, 4), rng.randint(2, 20), cols)
        drawn = case(name, shape, dtype)
        make = drawn.maker(device, seed)
        inputs = {key: relayout(t, rng) for key, t in drawn.workload.inputs(make).items()}
        grads = [relayout(make.normal(y.shape, y.dtype), rng) for y in drawn.forward(inputs)]
        assert_accurate(drawn, device, seed=seed, inputs=inputs, grads=grads)


@quick_builds
@pytest.mark.parametrize("name", [name for name in DISTINCT if "norm" not in name[:11]])
def test_the_mixed_dtypes_of_training(device, name):
    for mix in cases.training_mixes(WORKLOADS[name], [BF16, FP32])[2:] or [BF16]:
        assert_accurate(case(name, (1, 2, 9, 64), mix), device)


@every_workload
def test_an_expanded_gradient(device, name):
    drawn = case(name, (2, 3, 5, 37), FP32)
    outputs = drawn.forward(drawn.workload.inputs(drawn.maker(device)))
    grads = [torch.randn(y.shape[-1], device=device).expand(y.shape) for y in outputs]
    assert_accurate(drawn, device, grads=grads)


@every_workload
def test_outputs_are_fresh_and_the_incoming_gradient_is_kept(device, name):
    drawn = case(name, (2, 3, 5, 37), FP32)
    inputs = drawn.workload.inputs(drawn.maker(device))
    inputs["x"] = inputs["x"].transpose(0, 1).contiguous().transpose(0, 1)
    for y in drawn.forward(inputs):
        assert y.is_contiguous()
        assert y._base is None
        r, g = torch.zeros_like(y, requires_grad=True), torch.randn_like(y)
        original = g.clone()
        (y + r).backward(g, retain_graph=True)
        assert torch.equal(g, original)
        assert torch.equal(r.grad, original)


@pytest.mark.parametrize("backend_name", ["torch", "cuda-emulated"])
@pytest.mark.parametrize("shape", [(1, 3, 0, 8), (0, 1, 2, 8), (1, 2, 3, 0)], ids=str)
@every_workload
def test_empty_tensors(name, shape, backend_name):
    if shape[-1] == 0 and re.search("cross_entropy|rotary|qkv|^permute", name):
        shape = (2, 0, 3, 8)
    drawn = case(name, shape, FP32)
    inputs = drawn.workload.inputs(drawn.maker(torch.device("cpu")))
    with mk.use_backend(backend_name):
        outputs = drawn.forward(inputs)
        sum(y.sum() for y in outputs).backward()
    assert all(y.numel() == 0 for y in outputs)
    for tensor in cases.trainable(inputs).values():
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))


@on_64_lanes
@pytest.mark.backends("cuda-emulated", "hip-emulated", "sycl-cpu", "gpu")
@pytest.mark.parametrize("name", ["causal_softmax", "layer_norm", "bias_gelu"])
def test_more_blocks_than_one_launch_holds(device, name, monkeypatch, fresh_instances):
    backend = mk.backend_for(device)
    small = dataclasses.replace(backend.target(device), max_grid_threads=1024)
    monkeypatch.setattr(backend, "target", lambda _: small)
    assert_accurate(case(name, (2, 3, 37, 37), FP32), device)


@on_every_vendor
@pytest.mark.backends("cuda-emulated", "hip-emulated", "sycl-cpu")
@pytest.mark.parametrize("name", ["causal_softmax", "layer_norm", "cross_entropy", "rotary"])
def test_rows_more_than_32_bits_apart(device, name):
    drawn = case(name, (1, 1, 2, 2048), BF16)
    inputs = drawn.workload.inputs(drawn.maker(device))
    untouched = torch.empty(2**31 + 4096, dtype=BF16)  # so it takes no memory
    far = untouched.as_strided(drawn.shape, (0, 0, 2**31 + 2048, 1)).copy_(inputs["x"].detach())
    assert torch.equal(drawn.forward({**inputs, "x": far})[0], drawn.forward(inputs)[0])
