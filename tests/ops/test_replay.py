"""A repeated call takes a shorter way, which must not show in its result."""

import os
from unittest import mock

import pytest
import torch
from op_checks import DISTINCT, FP32, assert_accurate, case, one_kernel_backend
from torch.fx.experimental.proxy_tensor import make_fx

import megatron_kernels as mk
from megatron_kernels.ops.permute import ListPlaces
from megatron_kernels.runtime import kernel, operator

pytestmark = [one_kernel_backend, pytest.mark.usefixtures("fresh_instances")]


def norm(x):
    return mk.layer_norm(x, x.shape[-1])


@pytest.mark.parametrize("name", [name for name in DISTINCT if name != "linear_cross_entropy"])
def test_every_op_is_repeated_on_new_tensors(device, name, monkeypatch):
    drawn = case(name, (2, 3, 5, 37), FP32)
    assert_accurate(drawn, device, seed=0)

    def check(_, call):
        assert isinstance(call, ListPlaces)  # which runs ops of torch's before its kernel

    monkeypatch.setattr(operator._Operator, "check", check)
    assert_accurate(drawn, device, seed=1)


def test_one_tensor_in_two_places_is_not_taken_for_the_rule(device):
    a, b = torch.randn(2, 4, 64, device=device)
    assert torch.equal(mk.bias_dropout_add(a, None, a), a + a)
    assert torch.equal(mk.bias_dropout_add(a, None, b), a + b)
    assert torch.equal(mk.bias_dropout_add(b, None, b), b + b)


def test_tensors_that_only_look_alike(device):
    storage = torch.randn(64 * 64 + 1, device=device)
    x = storage[:-1].view(64, 64)
    zeros = torch._efficientzerotensor(64, 64, device=device)
    for other in (x, storage[1:].view(64, 64), x.T, x.T, torch._neg_view(x), zeros):
        with mk.use_backend("torch"):
            expected = norm(other)
        torch.testing.assert_close(norm(other), expected)


def test_a_tracer_still_sees_the_op(device):
    x, other = torch.randn(2, 4, 64, device=device)
    with torch.no_grad():
        norm(x)
        for traced in (make_fx(norm)(x), make_fx(norm, pre_dispatch=True)(x)):
            assert torch.equal(traced(other), norm(other))


def test_changing_shapes_do_not_fill_memory(device, monkeypatch):
    monkeypatch.setattr("megatron_kernels.runtime.replay._MAX_REPLAYS", 5)
    for rows in range(1, 20):
        norm(torch.ones(rows, 64, device=device))
        assert 0 < len(kernel.replays) <= 5


def test_a_new_width_loads_nothing_and_reads_no_file(device):
    def decode(widths):
        for keys in widths:
            mk.scaled_masked_softmax(torch.zeros(1, keys, device=device))

    decode([15, 16])
    with mock.patch.object(os, "stat", wraps=os.stat) as stat:
        decode(range(17, 129))
    assert len(kernel.instances) == 2
    assert not stat.called
