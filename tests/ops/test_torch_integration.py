"""The ops under torch's own machinery."""

import io
import threading

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from op_checks import BF16, DISTINCT, FP32, FULLEST, case, one_kernel_backend, swept
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_kernels as mk
from megatron_kernels import ops
from megatron_kernels.checks.cases import trainable
from megatron_kernels.checks.workloads import WORKLOADS

every_workload = pytest.mark.parametrize("name", DISTINCT)
every_op = pytest.mark.parametrize("name", [n if n in FULLEST else swept(n) for n in DISTINCT])
CPU = torch.device("cpu")


def drawn(name, device, shape=(2, 3, 5, 37), dtype=FP32):
    chosen = case(name, shape, dtype)
    return chosen.forward, chosen.workload.inputs(chosen.maker(device))


def both_ways(forward, inputs):
    torch.manual_seed(0)
    outputs = forward(inputs)
    grads = [y.detach().cos() for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, list(trainable(inputs).values()), grads)]


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "megatron_kernels":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@one_kernel_backend
@every_op
def test_opcheck(device, name):
    with OurCalls() as seen:
        both_ways(*drawn(name, device))
    *forwards, (backward, backward_args) = seen.calls
    assert len(forwards) == 1 + (name == "permute")  # which first lists the places
    for forward, forward_args in forwards:
        torch.library.opcheck(forward, forward_args)
    detached = [arg.detach() if torch.is_tensor(arg) else arg for arg in backward_args]
    torch.library.opcheck(backward, tuple(detached))


@one_kernel_backend
@every_op
def test_one_compiled_graph_serves_every_shape(device, name):
    torch.compiler.reset()
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    forward, _ = drawn(name, device)
    compiled = torch.compile(forward, backend=graphs, fullgraph=True, dynamic=True)
    counts = []
    for shape in [(2, 3, 5, 37), (4, 6, 7, 45)]:
        _, inputs = drawn(name, device, shape)
        assert all(map(torch.equal, both_ways(compiled, inputs), both_ways(forward, inputs)))
        counts.append(graphs.frame_count)
    assert counts[0] == counts[1] > 0


WITH_A_FLOAT = {
    "scale and dropout_p": lambda x, f: mk.scaled_masked_softmax(x, None, f, dropout_p=f),
    "eps": lambda x, f: mk.layer_norm(x, 37, eps=f),
    "p": lambda x, f: mk.bias_dropout_add(x, None, 2 * x, f),
    "p and eps": lambda x, f: mk.bias_dropout_add_rms_norm(x, None, 2 * x, f, eps=f)[0],
    "losses": lambda x, f: mk.vocab_parallel_cross_entropy(
        x, (x[:, 0] > 0).long(), f, z_loss=f, soft_cap=f
    ),
    "linear": lambda x, f: mk.linear_cross_entropy(x, 2 * x, (x[:, 0] > 0).long(), f, z_loss=f),
}
with_variable_floats = pytest.mark.skipif(
    not hasattr(torch.fx.experimental.symbolic_shapes, "has_static_value"),
    reason="this torch compiles again for each float",
)


@one_kernel_backend
@pytest.mark.parametrize(
    ("name", "kind", "compiler"),
    [
        *(pytest.param(n, float, "aot_eager", marks=with_variable_floats) for n in WITH_A_FLOAT),
        ("scale and dropout_p", np.float64, "aot_eager"),
        ("p and eps", np.float32, "eager"),
        pytest.param("eps", float, "inductor", marks=[pytest.mark.toolchain, with_variable_floats]),
    ],
)
def test_one_compiled_graph_serves_every_float(device, name, kind, compiler):
    torch.compiler.reset()
    graphs = torch._dynamo.testing.CompileCounterWithBackend(compiler)
    compiled = torch.compile(WITH_A_FLOAT[name], backend=graphs, fullgraph=True, dynamic=True)
    inputs = {"x": torch.randn(5, 37, device=device, requires_grad=True)}
    for value in (kind(step / 16) for step in range(1, 13)):
        ours, eager = (
            both_ways(lambda inputs, f=function, v=value: (f(inputs["x"], v),), inputs)
            for function in (compiled, WITH_A_FLOAT[name])
        )
        assert all(map(torch.equal, ours, eager))
    assert graphs.frame_count <= 2
    with pytest.raises(Exception, match="must be from"):
        compiled(inputs["x"], kind(-0.5))


@pytest.mark.toolchain
@one_kernel_backend
def test_modules_under_inductor(device):
    torch.compiler.reset()
    norm, softmax = mk.nn.LayerNorm(37, device=device), mk.nn.FusedScaleMaskSoftmax(causal=True)

    def forward(inputs):
        y = softmax(norm(inputs["x"] * 2))
        return (mk.scaled_masked_softmax(y, scale=torch.tensor(3)) * 2,)

    inputs = {"x": torch.randn(2, 5, 37, device=device, requires_grad=True)}
    compiled = both_ways(torch.compile(forward, fullgraph=True, dynamic=True), inputs)
    assert all(map(torch.equal, compiled, both_ways(forward, inputs)))


@one_kernel_backend
@every_workload
def test_autocast_changes_nothing(device, name):
    forward, inputs = drawn(name, device)
    with torch.autocast(device.type, dtype=BF16):
        under_autocast = both_ways(forward, inputs)
    assert all(map(torch.equal, under_autocast, both_ways(forward, inputs)))


@one_kernel_backend
def test_make_fx_keeps_the_kernel(device):
    graph = make_fx(lambda x: mk.layer_norm(x, 37))(torch.randn(3, 37, device=device))
    x = torch.randn(3, 37, device=device)
    assert torch.equal(graph(x), mk.layer_norm(x, 37))


@one_kernel_backend
@every_workload
def test_inference_mode(device, name):
    forward, inputs = drawn(name, device)
    expected = both_ways(forward, inputs)[0]
    with torch.inference_mode():
        torch.manual_seed(0)
        assert torch.equal(forward(inputs)[0], expected)


@every_workload
def test_fake_and_meta_tensors_launch_nothing(name):
    forward, inputs = drawn(name, CPU)
    shapes = [t.shape for t in both_ways(forward, inputs)]
    ops.launch_counts.clear()
    with mk.use_backend("cuda-emulated"):
        meta = {key: t.to("meta") for key, t in inputs.items()}
        assert [t.shape for t in both_ways(forward, meta)] == shapes
        with FakeTensorMode() as mode:
            fake = {key: mode.from_tensor(t) for key, t in inputs.items()}
            assert [t.shape for t in both_ways(forward, fake)] == shapes
    assert not ops.launch_counts


@pytest.mark.parametrize("name", WORKLOADS)
def test_fp64_takes_the_formula_and_passes_gradcheck(name):
    forward, inputs = drawn(name, CPU, (1, 2, 3, 6), torch.float64)

    def seeded(*tensors):
        torch.manual_seed(0)
        return forward(dict(zip(inputs, tensors, strict=True)))

    with mk.use_backend("cuda-emulated"):
        assert torch.autograd.gradcheck(seeded, tuple(inputs.values()), fast_mode=True)


@pytest.mark.parametrize(
    "name", [name for name in DISTINCT if name not in ("rotary", "rotary_qk", "permute")]
)
def test_double_backward_raises(name):
    forward, inputs = drawn(name, CPU)
    (dx,) = torch.autograd.grad(forward(inputs)[0].square().sum(), inputs["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        dx.square().sum().backward()


def test_forward_mode_raises_even_without_grad():
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError):
        mk.layer_norm(forward_ad.make_dual(torch.randn(3, 8), torch.randn(3, 8)), 8)


def test_prebuilding_compiles_what_a_step_needs_and_does_nothing_else(
    monkeypatch, tmp_path, fresh_instances
):
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path))
    forward, inputs = drawn("causal_softmax_dropout", CPU, (1, 1, 2, 24), BF16)
    state = torch.get_rng_state()
    ops.launch_counts.clear()
    with mk.use_backend("cuda-emulated"), ops.prebuilding():
        forward(inputs)[0].sum().backward()
    assert len(list(tmp_path.rglob("*.so"))) == 2
    assert torch.equal(torch.get_rng_state(), state)
    assert not ops.launch_counts


def test_use_backend_blocks_may_end_in_any_order():
    entered, may_leave = threading.Event(), threading.Event()

    def second_block():
        with mk.use_backend("hip-emulated"):
            entered.set()
            may_leave.wait(60)

    before, thread = mk.backend_for(CPU), threading.Thread(target=second_block)
    with mk.use_backend("cuda-emulated"):
        thread.start()
        assert entered.wait(60)
    meanwhile = mk.backend_for(CPU)
    may_leave.set()
    thread.join(60)
    assert meanwhile.name == "hip-emulated"
    assert mk.backend_for(CPU) is before


@pytest.mark.filterwarnings("ignore")
def test_a_traced_module_cannot_be_saved():
    traced = torch.jit.trace(mk.nn.LayerNorm(8), torch.randn(3, 8), check_trace=False)
    with pytest.raises(RuntimeError, match="Could not export Python function call"):
        torch.jit.save(traced, io.BytesIO())
