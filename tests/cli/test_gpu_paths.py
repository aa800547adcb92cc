"""The parts of `report` and `bench` that only a GPU reaches, run against stand-ins for one."""

import contextlib
import importlib.util
import json
import socket
from types import SimpleNamespace

import pytest
import torch

from megatron_kernels import backends
from megatron_kernels.bench import measure, peers, timing
from megatron_kernels.bench.measure import OURS, Measurement
from megatron_kernels.checks import streams
from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes
from megatron_kernels.report import environment, plan, privacy, results, text, worker
from megatron_kernels.report.results import Report, Result

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def small(name):
    return Case(WORKLOADS[name], (2, 2, 3, 16), Dtypes.all(torch.float32))


def test_the_plan_for_a_gpu_has_every_workload_in_order_of_value(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in ("torch", "triton"))
    steps = plan.steps(list(WORKLOADS.values()), CUDA)
    assert len({step.name for step in steps}) == len(steps)
    assert [s.section for s in steps] == sorted((s.section for s in steps), key=plan.SECTIONS.index)
    assert all(plan.kind_of(step.name) == step.kind for step in steps)
    for kind in (plan.ACCURACY, plan.SIDE_STREAM, plan.GRAPH_REPLAY, OURS, "eager", "compile"):
        assert {step.case.workload.name for step in steps if step.kind == kind} == set(WORKLOADS)
    training = [step for step in steps if step.section == plan.TRAINING]
    assert {s.case.workload.op for s in training} == {
        w.op for w in WORKLOADS.values() if not w.like
    }
    assert list(dict.fromkeys(step.kind for step in training)) == [OURS, "eager", "compile"]
    assert "causal_softmax_dropout bf16 1x4x8192x8192: eager" in {s.name for s in training}
    assert "liger: it is not installed" in plan.left_out(CUDA)


@pytest.fixture
def graphs(monkeypatch):
    """A graph that, as a real one, reruns what it captured into the same tensors."""
    state = SimpleNamespace(captured=None, capturing=False, replay=lambda run: run())
    real = streams._BothPasses.__call__

    def call(self):
        outputs = real(self)
        if state.capturing:
            state.captured = (lambda: real(self), outputs)
        return outputs

    @contextlib.contextmanager
    def capture(graph, stream):
        state.capturing = True
        yield
        state.capturing = False

    def replay():
        run, outputs = state.captured
        for output, new in zip(outputs, state.replay(run), strict=False):
            output.copy_(new)

    monkeypatch.setattr(streams._BothPasses, "__call__", call)
    for name in ("Stream", "stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch.cpu, name))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=replay))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(streams, "_BUSY_ELEMENTS", 1)
    return state


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_sound_op_passes_the_stream_and_graph_checks(graphs, name):
    runner = worker.Runner(backends.get_backend("torch"), CPU)
    for kind in (plan.SIDE_STREAM, plan.GRAPH_REPLAY):
        result = runner.run(plan.Step(plan.STREAMS, kind, small(name)))
        assert (result.status, result.detail) == ("ok", "")


def test_a_graph_that_missed_a_kernel_or_froze_its_seed_fails(graphs):
    graphs.replay = lambda run: run()[:1]
    assert "another result on new values" in streams.graph_replay(small("layer_norm"), CPU)
    graphs.replay = lambda run: (torch.manual_seed(0), run())[1]
    assert "drops the same" in streams.graph_replay(small("bias_dropout_add"), CPU)


@pytest.mark.parametrize(("name", "fails"), [("linear_cross_entropy", 0), ("cross_entropy", 1)])
def test_only_the_vendors_products_may_differ_in_their_last_bits(graphs, name, fails):
    graphs.replay = lambda run: [x * (1 + 2**-22) for x in run()]
    assert bool(streams.graph_replay(small(name), CPU)) == fails


def test_a_kernel_that_overtakes_its_stream_fails(graphs, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, _: self)  # still in the queue
    monkeypatch.setattr(Case, "forward", lambda _, inputs: (inputs["x"] * inputs["bias"],))
    assert "another result" in streams.side_stream(small("bias_gelu"), CPU)


def test_a_gpu_is_timed_between_events_behind_a_backlog(monkeypatch):
    timer, queue = timing.Timer(CPU, 0.001), []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.milliseconds = sum(queue)

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(timer, "_copy", lambda: queue.append(7))
    timer.device = CUDA
    assert timer.seconds(lambda: queue.append(2)) == pytest.approx(2e-3)
    assert 7 in queue


@pytest.mark.parametrize("name", WORKLOADS)
def test_what_eager_and_compile_are_given_agrees_with_ours(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    for peer in ("eager", "compile"):
        forward, backward = measure.measure_peer(small(name), timing.Timer(CPU, 0.001), peer)
        assert forward.percent_of_limit > 0 < backward.percent_of_limit


def test_a_peer_that_returns_a_mean_gets_a_gradient_of_one_and_a_joint_figure(monkeypatch):
    upstream = []

    def mean_loss(case, inputs):
        def forward():
            loss = case.forward(inputs)[0].mean()
            loss.register_hook(upstream.append)
            return loss

        return forward

    monkeypatch.setitem(peers.PEERS, "liger", mean_loss)
    both = measure.measure_peer(small("cross_entropy"), timing.Timer(CPU, 0.001), "liger")
    assert {float(gradient) for gradient in upstream} == {1.0}
    assert both[0].joint
    assert both[0].percent_of_limit == both[1].percent_of_limit


def test_a_step_that_runs_out_of_memory_is_no_failure(monkeypatch):
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(measure, "measure_ours", exhausted)
    runner = worker.Runner(backends.get_backend("torch"), CPU)
    result = runner.run(plan.Step(plan.TRAINING, OURS, small("layer_norm")))
    assert (result.status, result.is_our_fault) == (results.NO_MEMORY, False)
    assert runner.device_works()


def test_the_page_of_a_gpu(monkeypatch, tmp_path):
    h100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: h100)
    backend = type(backends.get_backend("cuda"))()
    report = Report(environment.of_results(backend, CUDA), environment.of_machine(CUDA))

    def timed(op, cols, who, *percents, joint=False):
        both = [
            Measurement(op, "bf16", (1, cols), who, way, 1e4 / p, 30 * p, p, joint=joint)
            for way, p in zip(measure.DIRECTIONS, percents, strict=True)
        ]
        report.results[f"{op}: {who}"] = Result(plan.TRAINING, who, "ok", measurements=both)

    timed("layer_norm", 4096, OURS, 100, 80)
    timed("layer_norm", 4096, "eager", 50, 40)
    timed("cross_entropy", 50304, OURS, 90, 90)
    timed("cross_entropy", 50304, "liger", 100, 100, joint=True)
    report.results["a: apex"] = Result(plan.TRAINING, "apex", "crashed", "in <path>")
    host = {"mk.layer_norm": 20.0, "F.layer_norm": 10.0}
    report.results["b: host time"] = Result(plan.HOST, "host time", "ok", host_microseconds=host)

    (tmp_path / "report.json").write_text(json.dumps(report.to_json()))
    assert results.load(tmp_path / "report.json") == report
    assert not report.faults
    page = text.markdown(report, "report.svg")
    for expected in (
        "1 of 2 kernels meet the target for an H100 or H200, and 1 of 2 are as fast as",
        "2.0 times the host time",
        "a copy at 3000 GB/s",
        "| Kernel | Width | µs | Ours | Target | eager | liger | Speed-up |",
        "| layer_norm | 4096 | 100 / 125 | **100 / 80** | 95 / 85 | 50 / 40 |  | 2.00 |",
        "| cross_entropy | 50304 | 111 / 111 | 90 / 90 | 85 / 85 |  | 100 | 0.90 |",
        r"- crashed a: apex: in \<path>",
        "| memory_gib | 80 |",
    ):
        assert expected in page
    assert "mean nothing" not in page


@pytest.mark.parametrize(
    ("said", "posted"),
    [
        ("/opt/rocm/bin/clang++ (19.1) failed", "<path> (19.1) failed"),
        ('File "/scratch/project_1/a.py", line 3', 'File "<path>", line 3'),
        ("-I/appl/cuda -ccbin=/usr/bin/g++", "-I<path> -ccbin=<path>"),
        ("-isystem/appl/rocm '-iquote../x/y'", "-isystem<path> '-iquote<path>'"),
        ("\x1b[01m\x1b[K/appl/a.h:3:\x1b[m error", "<path>:3: error"),
        ("at /users/My Name/.cache/x: full", "at <path>: full"),
        ("in ~/kernels and ../secret/b.h", "in <path> and <path>"),
        ("Anna on NID0042, torch_anna", "<user> on <host>, torch_<user>"),
        ("on nid0042.lumi.fi", "on <host>"),
        ("annals of csrc/norm.h, 3 GB/s, a / b", "annals of csrc/norm.h, 3 GB/s, a / b"),
    ],
)
def test_what_is_posted_names_nobody(monkeypatch, said, posted):
    monkeypatch.setenv("HOME", "/users/My Name")
    monkeypatch.setenv("LOGNAME", "anna")
    monkeypatch.setattr(socket, "gethostname", lambda: "nid0042.lumi.fi")
    assert privacy.scrub(said) == posted
