"""Shared by the op tests."""

import math

import pytest
import torch

from megatron_kernels.checks import accuracy
from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# A SYCL library takes ten times as long to build, so sweeps over many libraries leave it out.
quick_builds = pytest.mark.backends("torch", "cuda-emulated", "hip-emulated", "gpu")
one_kernel_backend = pytest.mark.backends("cuda-emulated", "gpu")
on_64_lanes = pytest.mark.also_on("hip-emulated")
on_every_vendor = pytest.mark.also_on("hip-emulated", "sycl-cpu")

# Sweeps over layouts and torch's machinery leave out a workload that is like another.
DISTINCT = [name for name, workload in WORKLOADS.items() if not workload.like]
# The slowest tests leave out these too, since other workloads have every option that they have.
_SIMPLER = {
    *("causal_softmax", "masked_softmax", "plain_softmax", "causal_softmax_dropout"),
    *("layer_norm_from_output", "rms_norm", "bias_dropout_add_layer_norm_from_output"),
}
FULLEST = [name for name in DISTINCT if name not in _SIMPLER]


def swept(*values):
    """A test's parameters that only --sweeps runs."""
    return pytest.param(*values, marks=pytest.mark.sweep)


def case(name, shape, dtypes):
    dtypes = Dtypes(*dtypes) if isinstance(dtypes, tuple) else Dtypes.all(dtypes)
    return Case(WORKLOADS[name], tuple(shape), dtypes)


def assert_accurate(case, device, **options):
    findings = accuracy.check(case, device, **options)
    assert all(finding.passed for finding in findings), f"{case}: {findings}"


def assert_rounds_to(actual, exact):
    """Within rounding of the right values, and exactly zero where they are."""
    exact = torch.as_tensor(exact, dtype=torch.float64, device="cpu").expand(actual.shape)
    actual = actual.detach().cpu()
    assert accuracy.row_error(actual, exact) <= accuracy.rounding_floor(actual.dtype)
    assert not actual[exact == 0].any()


def relayout(tensor, rng):
    """The same values at other strides and alignment, with NaN in the gaps."""
    if tensor.dim() == 0:
        return tensor
    order = list(range(tensor.dim()))
    kind = rng.choice(["contiguous", "offset", "padded", "permuted", "transposed", "stepped"])
    if kind == "permuted":
        order = [*rng.sample(order[:-1], len(order) - 1), order[-1]]
    elif kind == "transposed":
        order.reverse()
    *leading, cols = (tensor.shape[axis] for axis in order)
    step = 2 if kind == "stepped" else 1
    wide = cols * step + (rng.choice([1, 8]) if kind == "padded" else 0)
    offset = rng.choice([1, 2, 3, 4]) if kind == "offset" else 0
    gap = math.nan if tensor.is_floating_point() else 1
    storage = tensor.new_full((offset + math.prod(leading) * wide,), gap)
    view = storage[offset:].view(*leading, wide)[..., : cols * step : step]
    view = view.permute(*(order.index(axis) for axis in range(tensor.dim())))
    return view.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)
