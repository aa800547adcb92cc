"""What only a GPU can show: huge tensors, streams, graphs and several devices."""

import pytest
import torch
from op_checks import BF16, FP16, case

import megatron_kernels as mk
from megatron_kernels.checks.cases import trainable
from megatron_kernels.checks.workloads import WORKLOADS

pytestmark = pytest.mark.backends("gpu")
every_workload = pytest.mark.parametrize("name", WORKLOADS)


def need_gib(device, gib):
    if getattr(torch, device.type).get_device_properties(device).total_memory < gib * 2**30:
        pytest.skip(f"needs a GPU with {gib} GiB")


def step(name, device):
    """A function that runs the workload both ways, and the x that it reads."""
    drawn = case(name, (2, 2, 9, 2048), BF16)
    inputs = drawn.workload.inputs(drawn.maker(device))

    def run():
        outputs = drawn.forward(inputs)
        grads = torch.autograd.grad(outputs, list(trainable(inputs).values()), outputs)
        return [tensor.detach() for tensor in (*outputs, *grads)]

    return run, inputs["x"].detach()


@pytest.fixture(autouse=True)
def skip_early(request, backend):
    """Before `device`, which would otherwise complain that no kernel ran."""
    place = mk.backends.default_device()
    if "huge" in request.node.name:
        need_gib(place, 30)
    if "graph" in request.node.name and place.type != "cuda":
        pytest.skip("needs CUDA or HIP graphs")


@pytest.mark.parametrize(
    ("shape", "op"),
    [
        ((129, 4096, 4096), lambda x: mk.scaled_masked_softmax(x, causal=True)),
        ((129, 4096, 4096), lambda x: mk.scaled_masked_softmax(x, x[-1].detach() > 1)),
        ((262145, 8192), lambda x: mk.layer_norm(x, 8192)),
        ((262145, 8192), mk.bias_gelu),
    ],
    ids=["causal", "masked", "norm", "gelu"],
)
def test_huge_tensors(device, shape, op):
    def last_slices(x):
        y = op(x.requires_grad_())
        return y[-1].clone(), torch.autograd.grad(y, x, x.detach())[0][-1].clone()

    x = torch.randn(shape, device=device, dtype=FP16)
    assert x.numel() > 2**31
    alone = last_slices(x[-1:].clone())
    assert all(map(torch.equal, last_slices(x), alone))


def test_millions_of_rows(device):
    y = mk.layer_norm(torch.arange(3.0, device=device).repeat(2**23 + 1, 1), 3)
    exact = torch.tensor([-1.0, 0, 1], device=device) / (2 / 3 + 1e-5) ** 0.5
    assert (y - exact).abs().max() < 1e-6


@every_workload
def test_a_side_stream(device, name):
    module, (run, x) = getattr(torch, device.type), step(name, device)
    torch.manual_seed(0)
    expected, values = run(), x.clone()
    x.zero_()
    module.synchronize()
    with module.stream(module.Stream()):
        busy = torch.ones(2**26, device=device)
        for _ in range(50):  # a kernel on another stream would run before x is ready
            busy.mul_(1)
        x.copy_(values)
        torch.manual_seed(0)
        actual = run()
    module.synchronize()
    assert all(map(torch.equal, actual, expected))


@every_workload
def test_graph_replay_on_new_values(device, name):
    run, x = step(name, device)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    x.neg_()
    torch.manual_seed(0)
    graph.replay()
    torch.manual_seed(0)
    expected = run()
    assert all(map(torch.equal, replayed, expected))
    graph.replay()
    assert torch.equal(replayed[0], expected[0]) != WORKLOADS[name].drops


@pytest.mark.multi_gpu
@pytest.mark.parametrize("name", ["causal_softmax_dropout", "layer_norm"])
def test_a_device_that_is_not_current(device, name):
    module = getattr(torch, device.type)
    other = torch.device(device.type, (device.index + 1) % module.device_count())
    results = []
    for place in (device, other):
        run, _ = step(name, place)
        torch.manual_seed(0)
        results.append([tensor.cpu() for tensor in run()])
        assert module.current_device() == device.index
    assert all(map(torch.equal, *results))


def test_the_workspace_does_not_grow_with_the_rows(device):
    module, extra = getattr(torch, device.type), []
    for rows in (2**15, 2**17):
        x = torch.randn(rows, 1024, device=device, dtype=BF16, requires_grad=True)
        y = mk.layer_norm(x, 1024)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        torch.autograd.grad(y, x, y)
        extra.append(module.max_memory_allocated() - before - x.nbytes)
    assert extra[1] <= extra[0] + 2**21  # the allocator rounds
