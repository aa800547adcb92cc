"""The whole path with the real ops: `build` on a login node, then a job with no compiler."""

import json
import sys
from pathlib import Path

from distributed import launching

JOB = """
import json, os, sys, torch
import megatron_kernels as mk

def watch(event, args):
    if event == "open" and not str(args[0]).endswith((".py", ".pyc")):
        opened.append((str(args[0]), args[2] & (os.O_WRONLY | os.O_RDWR)))
    elif event.startswith(("subprocess", "os.mkdir", "os.chmod", "os.rename", "fcntl")):
        effects.append(event)

x = torch.randn(3, 64, requires_grad=True)
weight, dy = torch.randn(64, requires_grad=True), torch.randn(3, 64)
y = torch.nn.functional.rms_norm(x, [64], weight)
expected = y, *torch.autograd.grad(y, (x, weight), dy)

opened, effects = [], []
sys.addaudithook(watch)
y = mk.rms_norm(x, [64], weight)
got = y, *torch.autograd.grad(y, (x, weight), dy)
report = {"opened": opened[:], "effects": effects[:]}
torch.testing.assert_close(got, expected)
try:
    mk.rms_norm(x.half(), [64])
except mk.BuildError as error:
    print(json.dumps({**report, "error": str(error)}))
"""


def python(*arguments, **settings):
    command = [sys.executable, *arguments]
    return launching.run(command, MEGATRON_KERNELS_BACKEND="hip-emulated", **settings).stdout


def test_a_job_runs_from_a_moved_cache_with_no_compiler(tmp_path):
    login, job = tmp_path / "login", tmp_path / "job's $cache: é"
    build = "-m megatron_kernels build --ops rms_norm --dtype fp32 --width 64"
    python(*build.split(), MEGATRON_KERNELS_CACHE=str(login))
    login.rename(job)

    report = json.loads(python("-c", JOB, MEGATRON_KERNELS_CACHE=str(job), PATH="", CXX=""))
    assert report["effects"] == []
    assert not any(writes for _, writes in report["opened"])
    paths = [Path(path) for path, _ in report["opened"]]
    assert len(set(paths)) == len(paths)
    # Forward and backward, and the headers that their keys come from.
    assert [path.suffix for path in paths if "csrc" not in path.parts] == [".so", ".so"]
    assert "is not in the cache" in report["error"]
    assert "Install g++, or set CXX" in report["error"]
