"""Real two-rank jobs on loopback."""

import json
import socket
import sys
from pathlib import Path

import pytest
from distributed import launching

RANKS = Path(__file__).with_name("ranks.py")
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def run_job(launcher, *arguments, **variables):
    command = [*launching.launcher(launcher, 2), "megatron_kernels", "run", RANKS, *arguments]
    return launching.run(command, **CPU_ONLY, **variables).stdout


@pytest.mark.toolchain
def test_init_and_reduce_under_mpich():
    assert run_job("mpich", "collectives").count("agrees") == 2


@pytest.mark.parametrize(
    "launcher", ["forked", pytest.param("deepspeed", marks=pytest.mark.toolchain)]
)
def test_deepspeed_trains_as_one_process_would(launcher):
    pytest.importorskip("deepspeed")
    output = run_job(launcher, "deepspeed_training", MEGATRON_KERNELS_BACKEND="cuda-emulated")
    assert output.count("agrees") == 2


@pytest.mark.toolchain
@pytest.mark.parametrize("launcher", ["torchrun", "mpich"])
def test_one_visible_gpu_serves_two_ranks_only_if_each_picked_its_own(launcher):
    command = [*launching.launcher(launcher, 2), "ranks", "one_gpu"]
    output = launching.run(command, cwd=RANKS.parent, CUDA_VISIBLE_DEVICES="0").stdout
    assert sorted(output.split()) == ["0:0:cuda:0", "0:4:cuda:0", "1:0:none", "1:5:cuda:0"]


@pytest.mark.parametrize(
    "launcher", ["forked", pytest.param("torchrun", marks=pytest.mark.toolchain)]
)
def test_preflight_prints_one_table(launcher):
    output = run_job(launcher, "preflight", "none", "0", "120")
    rows = [line.split() for line in output.splitlines() if socket.gethostname() in line]
    assert rows == [[rank, socket.gethostname(), "cpu", "ok", "ok"] for rank in "01"]
    assert output.count("All 2 ranks passed.") == 1


def start_preflight(fault, culprit, timeout=120, ranks=(0, 1)):
    """Started by hand, so that no launcher ends the survivors, as under srun."""
    shared = launching.environment(WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", **CPU_ONLY)
    command = [sys.executable, RANKS, "preflight", fault, culprit, timeout]
    return [
        launching.start(command, {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in ranks
    ]


def failed(processes):
    results = [launching.finish(process) for process in processes]
    assert all(result.returncode for result in results)
    return results


@pytest.mark.parametrize(
    ("fault", "kernels", "collectives", "message"),
    [
        ("miscomputes", "FAILED", "ok", "softmax is off by 3"),
        ("raises", "FAILED", "ok", "uncorrectable ECC error"),
        ("corrupts", "ok", "FAILED", "broadcast gave wrong values"),
    ],
)
def test_preflight_names_a_failing_rank(fault, kernels, collectives, message):
    first, second = failed(start_preflight(fault, 1))
    good, bad = json.loads(first.stdout)["ranks"]
    assert (good["kernels"], good["collectives"], good["failures"]) == ("ok", "ok", [])
    assert (bad["host"], bad["device"]) == (socket.gethostname(), "cpu")
    assert (bad["kernels"], bad["collectives"]) == (kernels, collectives)
    assert message in bad["failures"][0]
    assert second.stdout == ""


def test_preflight_outlives_a_silent_rank():
    """The jobs wait out their time limits side by side."""
    silences = ("dies", (0, 1)), ("hangs", (0, 1)), ("absent", (0,))
    jobs = [start_preflight(fault, 1, timeout=5, ranks=ranks) for fault, ranks in silences]
    headless = start_preflight("dies", 0, timeout=5)
    for job in jobs:
        good, bad = json.loads(failed(job)[0].stdout)["ranks"]
        assert (good["kernels"], good["failures"]) == ("ok", [])
        assert bad["kernels"] == "NO ANSWER"
    assert "rank 0 at 127.0.0.1" in failed(headless)[1].stderr
