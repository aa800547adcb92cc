"""`test`, `bench` and `build`."""

import dataclasses
import itertools
import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import toolchains
import torch
from op_checks import swept

import megatron_kernels as mk
from megatron_kernels import backends
from megatron_kernels.backends import tuning
from megatron_kernels.bench import peers, sizes
from megatron_kernels.checks import accuracy, cases
from megatron_kernels.checks.workloads import OPS, WORKLOADS, Dtypes
from megatron_kernels.cli.main import main
from megatron_kernels.ops import launch_counts
from megatron_kernels.runtime import kernel, prebuild

CPU = torch.device("cpu")
BF16, FP32 = torch.bfloat16, torch.float32
EMULATED = ["--backend", "cuda-emulated"]


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main([str(word) for word in words]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


@pytest.fixture
def own_cache(tmp_path, monkeypatch, fresh_instances):
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        swept("cuda-emulated", []),
        swept("hip-emulated", []),
        pytest.param("sycl-cpu", ["--quick"], marks=[pytest.mark.toolchain, pytest.mark.sweep]),
    ],
)
def test_the_self_test_passes(run, backend, options):
    if backend == "sycl-cpu":
        toolchains.require("sycl")
    launch_counts.clear()
    report = run("test", "--backend", backend, "--json", *options)
    assert report["passed"]
    assert {row["op"] for row in report["results"]} == set(WORKLOADS)
    assert {name for name, _ in launch_counts} == {backend} == {report["backend"]}


@pytest.mark.parametrize("quick", [False, True])
def test_the_self_test_has_every_workload(quick):
    assert {case.workload.name for case in cases.self_test(quick=quick)} == set(WORKLOADS)


def test_the_self_test_says_when_no_gpu_ran(run):
    text = run("test", *EMULATED, "--quick", "--ops", "Layer-Norm")
    assert "2 passed, 0 failed" in text
    assert "No GPU was tested" in text


def test_a_kernel_that_writes_nothing_fails_the_self_test(run, monkeypatch):
    def count_only(self, *_):
        launch_counts[self._counted_as] += 1

    monkeypatch.setattr(kernel.Instance, "run", count_only)
    assert "0 passed, 6 failed" in run("test", *EMULATED, "--quick", "--ops", "softmax", status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("test --ops sofmax", "valid values are softmax, layer_norm"),
        ("test --backend rocm", "valid values are auto, cuda, hip"),
        ("build --arch sm_90 --dtype fp8", "valid values are bf16"),
        ("build --arch sm_90 --width 0", "each must be a whole number"),
        ("build --arch a100", "is not an NVIDIA architecture"),
        ("build --backend torch", "compiles nothing"),
        ("bench --backend torch --tune", "compiles nothing"),
        ("bench --peers triton", "valid values are none, eager"),
        ("bench --minutes 1", "options of --tune"),
        ("report --minutes nan", "must be a positive number"),
        ("report --out /dev/null/folder", "Choose another --out"),
        ("build --arch sm_90 --kernel softmax", "is no kernel of this version"),
        ("bench --mib -1", "positive size"),
        ("bench --plot figure.doc", "must end in .png"),
        ("bench --plot no/such/folder.png", "cannot be written"),
    ],
)
def test_a_bad_option_is_explained(run, words, message):
    assert message in run(*words.split(), status=2)


@pytest.mark.parametrize("name", ["layer_norm", "bias_gelu", "bias_dropout_add_rms_norm"])
def test_the_self_test_has_more_rows_than_a_large_device_takes(
    run, monkeypatch, fresh_instances, name
):
    real_init, real_pack, trips = kernel.Instance.__init__, kernel.Instance.pack, []

    def on_a_large_device(self, *arguments):
        real_init(self, *arguments)
        self._resident_blocks = 40

    def pack(self, rows, cols, sums, params):
        trips.extend([rows / self.resident_rows(cols)] if sums else [])
        return real_pack(self, rows, cols, sums, params)

    monkeypatch.setattr(kernel.Instance, "__init__", on_a_large_device)
    monkeypatch.setattr(kernel.Instance, "pack", pack)
    assert run("test", *EMULATED, "--quick", "--ops", name, "--json")["passed"]
    assert 2 < min(trips) <= max(trips) < 3


def test_a_sum_over_many_rows_that_is_five_percent_off_fails():
    def fused(dtypes, x, weight, norm_bias):
        weight = weight * 1
        weight.register_hook(lambda gradient: 1.05 * gradient)
        return mk.layer_norm(x, 64, weight, norm_bias)

    faulty = dataclasses.replace(WORKLOADS["layer_norm"], fused=fused)
    findings = accuracy.check(cases.Case(faulty, (2, 2, 999, 64), Dtypes.all(BF16)), CPU)
    assert [finding.tensor for finding in findings if not finding.passed] == ["dweight"]


def test_a_full_build_has_what_autocast_and_the_forks_call():
    backend = backends.get_backend("cuda")
    (target,) = backend.build_targets(["sm_90"])
    every = cases.every_kernel(WORKLOADS.values(), [BF16, FP32], target, widths=[64])
    built = set(cases.record(every, backend, target).specs(backend, target))

    def tensor(dtype, *shape):
        return torch.zeros(*shape, 64, dtype=dtype, requires_grad=True)

    with prebuild.recording(backend, target) as job:
        for x, parameters, stream in itertools.product([BF16, FP32], repeat=3):
            rows, bias, residual = tensor(x, 2), tensor(parameters), tensor(stream, 2)
            outputs = [
                mk.bias_dropout_add(rows, bias, residual, 0.1),
                mk.bias_dropout_add(rows, None, residual),
                mk.layer_norm(rows, 64, bias, bias, out_dtype=stream),
                mk.rms_norm(rows, 64, bias, out_dtype=stream),
                mk.bias_gelu(rows, bias),
                mk.rotary_embedding(rows, bias.detach(), bias.detach()),
            ]
            if x == parameters or stream == FP32:  # a fork's norm gives its weight's dtype
                options = {"weight": bias, "out_dtype": parameters}
                outputs += mk.bias_dropout_add_rms_norm(rows, bias, residual, 0.1, **options)
            torch.autograd.backward(outputs, outputs)
    assert [spec.label for spec in job.specs(backend, target) if spec not in built] == []


def test_a_miss_names_a_command_that_builds_it(run, own_cache, monkeypatch):
    """With a mix of dtypes and a layout that no workload has."""
    monkeypatch.setenv("MEGATRON_KERNELS_NO_JIT", "1")
    monkeypatch.setattr(backends.get_backend("hip-emulated"), "_libraries", {})
    x = torch.ones(3, 65, dtype=BF16)[:, 1:].requires_grad_()
    bias = torch.zeros(64, dtype=torch.float16)

    def job():
        with mk.use_backend("hip-emulated"):
            with mk.ops.prebuilding():
                mk.bias_gelu(x, bias).sum().backward()
            return mk.bias_gelu(x, bias)

    with pytest.raises(mk.BuildError, match="builds the 2 that are missing") as miss:
        job()
    program, *words = shlex.split(re.search("`(.*)`$", str(miss.value))[1])
    assert program == "megatron-kernels"
    run(*words)
    assert job()[0, 0].item() == pytest.approx(0.841, abs=4e-3)
    assert os.environ["MEGATRON_KERNELS_NO_JIT"] == "1"


def test_what_build_makes_serves_every_width(run, monkeypatch):
    backend, built = backends.get_backend("cuda-emulated"), []
    monkeypatch.setattr(backend, "build", lambda specs, *_: built.extend(specs) or [])
    run("build", *EMULATED, "--ops", "plain_softmax", "--dtype", "BF16")
    with prebuild.recording(backend, backend.target(CPU)) as job:
        for cols in [*range(1, 70000, 997), *range(8, 70000, 1000)]:
            x = torch.zeros(1, cols, dtype=BF16, requires_grad=True)
            mk.scaled_masked_softmax(x).sum().backward()
    called = {request.spec for request in job.requests}
    assert len(called) > 20 and called <= set(built)


@pytest.mark.toolchain
@pytest.mark.parametrize(("toolchain", "arch"), [("nvcc", "8.0+PTX"), ("hip", "gfx90a:xnack-")])
def test_build_needs_no_gpu_and_infers_the_vendor(run, toolchain, arch):
    toolchains.require(toolchain)
    report = run("build", "--arch", arch, "--ops", "cross_entropy", "--dtype", "bf16", "--json")
    (target,) = report["targets"]
    assert (report["backend"], target["arch"]) in [("cuda", "sm_80"), ("hip", "gfx90a")]
    # Both directions, aligned and ragged, with and without z-loss and the soft cap.
    assert [Path(path).read_bytes()[:4] for path in target["libraries"]] == [b"\x7fELF"] * 8


@pytest.mark.parametrize(
    "ops", ["swiglu,rotary,permute,linear_cross_entropy", swept(",".join(OPS))]
)
def test_bench_reports_each_op_both_ways_and_plots(run, tmp_path, ops):
    plot = tmp_path / "bench.png"
    options = ["--ops", ops, "--width", 2048, "--mib", 0.01, "--peers", "eager", "--plot", plot]
    report = run("bench", *EMULATED, *options, "--json")
    timed = {
        (r["op"], r["implementation"], r["direction"])
        for r in report["results"]
        if r["microseconds"]
    }
    assert len(timed) == sum(each.op in ops.split(",") for each in WORKLOADS.values()) * 2 * 2
    assert not report["on_gpu"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_bench_does_not_credit_a_peer_with_a_wrong_result(run, monkeypatch):
    monkeypatch.setitem(peers.PEERS, "apex", lambda _, inputs: lambda: inputs["x"] * 1)
    text = run("bench", *EMULATED, "--ops", "plain_softmax", "--width", 2048, "--peers", "apex")
    assert "apex: ValueError: its result is not the same" in text


@pytest.mark.parametrize(
    ("name", "cols", "shape", "passes"),
    [
        ("causal_softmax", 2048, (16, 4, 2048, 2048), (1.5, 2)),
        ("masked_softmax", 16384, (1, 4, 16384, 16384), (2.125, 3)),
        ("layer_norm", 4096, (2048, 2, 8, 4096), (2, 3)),
    ],
)
def test_the_least_traffic(name, cols, shape, passes):
    case = sizes.case_of_size(WORKLOADS[name], cols, torch.bfloat16, 256)
    inputs = {"mask": torch.empty(1, 1, cols, cols, device="meta")} if "mask" in name else {}
    size = 2 * torch.Size(shape).numel()
    assert case.shape == shape
    assert [total / size for total in sizes.least_bytes(case, inputs)] == pytest.approx(
        passes, 1e-3
    )


def test_tuning_stores_the_fastest_schedule_that_is_right(run, own_cache, monkeypatch):
    seconds = {"resident64x1": 1e-6, "resident16x4": 2e-6}

    def time(*_, **__):
        return seconds.get(str(*tuning._trials.values()), 1.0)

    def run_unless_fastest(self, *arguments, real=kernel.Instance.run):
        if "resident64x1" not in self._label:
            real(self, *arguments)

    monkeypatch.setattr("megatron_kernels.bench.tune._time", time)
    monkeypatch.setattr(kernel.Instance, "run", run_unless_fastest)
    references = mock.Mock(wraps=accuracy._reference)
    monkeypatch.setattr(accuracy, "_reference", references)
    tune = ["bench", *EMULATED, "--tune", "--ops", "plain_softmax", "--width", 512, "--json"]
    assert len(run(*tune, "--minutes", 1e-9)["left"]) == 2
    report = run(*tune)
    assert [(t["winner"], list(t["rejected"])) for t in report["tuned"]] == [
        ("resident16x4", ["resident64x1"])
    ] * 2
    assert references.call_count == 4  # fp64 and eager, once for each kernel

    again = run(*tune)
    assert (again["tuned"], len(again["already_tuned"])) == ([], 2)
    assert run(*tune, "--retune")["tuned"] == report["tuned"]

    built = run(
        "build", *EMULATED, "--ops", "plain_softmax", "--dtype", "bf16", "--width", 512, "--json"
    )
    assert all("resident16x4" in path for path in built["targets"][0]["libraries"])
