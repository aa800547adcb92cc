"""`megatron-kernels report` from end to end, on the emulator."""

import fcntl
import functools
import getpass
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from cli import faulty_worker

from megatron_kernels.cli.main import main
from megatron_kernels.report import results, supervisor, worker

REPORT = ["report", "--backend", "cuda-emulated", "--ops", "rotary_qk", "--out"]


def saved(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.fixture
def forked_workers(monkeypatch):
    """Workers then share one import of torch, but miss any change to the environment."""
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(["torch"])
    monkeypatch.setattr(multiprocessing, "get_context", lambda _: forking)


@pytest.fixture
def faults(tmp_path, monkeypatch, forked_workers):
    """Plants faults. Once a kernel hangs, the supervisor's clock jumps by `wait` seconds."""

    def plant(by_label, wait):
        hanging, jumps = tmp_path / "hanging", []

        def monotonic():
            if hanging.exists():
                hanging.unlink()
                jumps.append(wait)
            return time.monotonic() + sum(jumps)

        target = functools.partial(faulty_worker.main, by_label, hanging)
        monkeypatch.setattr(worker, "main", target)
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=monotonic))

    return plant


def test_a_killed_report_goes_on_where_it_stopped(tmp_path, capsys, forked_workers):
    out = tmp_path / "it's $here"
    command = [sys.executable, "-m", "megatron_kernels", *REPORT, out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as first:
        try:
            shown = [first.stdout.readline().decode() for _ in range(3)][1:]
            children = Path(f"/proc/{first.pid}/task/{first.pid}/children")
            orphans = children.read_text().split() if children.exists() else []
        finally:
            first.kill()
    before = saved(out)
    assert all(name in line for name, line in zip(before["results"], shown, strict=False))
    assert len(before["results"]) >= 2
    assert before["skipped"]

    assert main([*REPORT, str(out)]) == 0
    printed, after = capsys.readouterr().out, saved(out)
    assert [name for name in after["planned"] if name in printed] == before["skipped"]
    assert list(after["results"]) == list(after["planned"])
    assert {result["status"] for result in after["results"].values()} == {"ok"}
    for status in (Path(f"/proc/{pid}/status") for pid in orphans):
        assert not status.exists() or "(zombie)" in status.read_text()

    page = (out / "report.md").read_text()
    assert "Passed all 4 checks" in page
    assert "| rotary_qk | 128 |" in page
    assert "times mean nothing" in page
    assert "times mean nothing" in printed
    plot = ElementTree.parse(out / "report.svg")
    labels = {label.text for label in plot.findall(".//{*}text")}
    assert {"rotary_qk, bf16", "eager", "backward"} <= labels
    assert {path.name for path in out.iterdir()} == {"report.json", "report.md", "report.svg"}

    after["environment"]["device"] = "NVIDIA H100"
    (out / "report.json").write_text(json.dumps(after))
    assert main([*REPORT, str(out)]) == 2
    assert "whose device is 'NVIDIA H100'" in capsys.readouterr().err
    assert saved(out) == after


def test_a_kernel_that_crashes_or_hangs_loses_nothing_else(tmp_path, faults):
    planted = {"fp16": "segfault", "fp32": "hang", "bf16-fp32": "sticky"}
    faults({f"rotary_qk-{k}": v for k, v in planted.items()}, supervisor.STEP_LIMIT + 1)
    assert main([*REPORT, str(tmp_path), "--minutes", "60"]) == 1
    report = saved(tmp_path)
    assert not report["skipped"]
    bad = [(r["status"], r["detail"]) for r in report["results"].values() if r["status"] != "ok"]
    assert bad == [
        ("crashed", "was killed by signal 11 (Segmentation fault)\nfault on <host> in <path>"),
        ("crashed", "was stopped after 120 s with no answer"),
        ("failed", "RuntimeError: an illegal memory access by <user>"),
    ]
    assert "FAILED: 3 of the steps" in (tmp_path / "report.md").read_text()
    everything = "".join(path.read_text() for path in tmp_path.glob("report.*"))
    for private in (socket.gethostname(), getpass.getuser(), str(tmp_path), sys.prefix, "/usr"):
        assert not re.search(rf"(?<!\w){re.escape(private)}(?!\w)", everything)


def test_at_its_time_limit_it_stops_and_says_what_it_skipped(tmp_path, faults, capsys):
    faults({"rotary_qk-fp16": "hang"}, wait=600)
    assert main([*REPORT, str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "Unfinished: 1 of 4 checks passed" in printed
    assert "Skipped self-test, for lack of time: 3 steps" in printed
    assert "fp16" in saved(tmp_path)["skipped"][0]


def test_with_no_compiler_it_says_so_once_and_can_be_run_again(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as bare:
        bare.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path / "cache"))
        bare.setenv("CXX", "absent++")
        assert main([*REPORT, str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("Install g++, or set CXX") == 1
    assert str(tmp_path) not in (tmp_path / "report.json").read_text()
    assert not results.load(tmp_path / "report.json").results


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("report.json", "", "is not a report"),
        ("report.json", '{"grades": []}', "is not a report"),
        ("report.json", '{"format": 2}', "its format is 2"),
        ("report.md", "my thesis", "would be overwritten"),
    ],
)
def test_another_file_in_the_folder_is_kept(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert main([*REPORT, str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, content)]


def test_a_second_rank_does_not_write_to_the_same_folder(tmp_path, capsys):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert main([*REPORT, str(tmp_path)]) == 2
    assert "srun -n1" in capsys.readouterr().err
    os.close(descriptor)
