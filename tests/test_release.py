"""What importing the package costs, and what a release promises. See also tools/check_wheel.sh."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]

# Records what happens between torch's import and the end of ours.
OBSERVE = """
import json, os, sys, threading, torch

def libraries():
    return {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}

def watch_calls(frame, event, function):
    if event == "call" and frame.f_globals.get("__name__") in ("torch.cuda", "torch.xpu"):
        gpu_calls.add(frame.f_code.co_name)

def watch_effects(event, args):
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event.startswith(("subprocess", "socket", "ctypes.dlopen", "os.fork", "os.mkdir",
                                   "os.putenv", "os.system", "os.posix_spawn")):
        effects.append(f"{event} {args[0]}")

gpu_calls, effects = set(), []
modules, mapped, finders = set(sys.modules), libraries(), list(sys.meta_path)
sys.addaudithook(watch_effects)
sys.setprofile(watch_calls)
import megatron_kernels
sys.setprofile(None)
print(json.dumps({
    "modules": sorted(set(sys.modules) - modules),
    "libraries": sorted(path for path in libraries() - mapped if "lib-dynload" not in path),
    "gpu_calls": sorted(gpu_calls),
    "effects": effects,
    "threads": threading.active_count(),
    "import_hooks": len(sys.meta_path) - len(finders),
}))
"""


def python(code, folder=CHECKOUT):
    command = [sys.executable, "-B", "-c", code]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def on_import():
    result = python(OBSERVE)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_import_is_cheap_because_it_loads_only_the_ops(on_import):
    # torch._dynamo alone would cost a second, and DeepSpeed several.
    light = {"megatron_kernels", *sys.stdlib_module_names}
    assert [name for name in on_import["modules"] if name.partition(".")[0] not in light] == []
    on_demand = tuple(f"megatron_kernels.{part}" for part in ("bench", "checks", "cli", "megatron"))
    assert [name for name in on_import["modules"] if name.startswith(on_demand)] == []


def test_import_leaves_the_gpu_alone_so_a_fork_is_safe(on_import):
    assert on_import["gpu_calls"] == []
    assert on_import["libraries"] == []
    assert on_import["threads"] == 1


def test_import_runs_writes_and_patches_nothing(on_import):
    assert on_import["effects"] == []
    assert on_import["import_hooks"] == 0


def test_an_old_torch_is_refused_by_name():
    result = python("import torch; torch.__version__ = '2.3.1+rocm6.0'; import megatron_kernels")
    assert "needs torch 2.4 or later, and found 2.3.1+rocm6.0" in result.stderr


def test_installing_never_replaces_a_users_torch():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert [name for name in project["dependencies"] if name.startswith("torch")] == ["torch"]


def test_an_upgrade_does_not_reach_a_running_job(tmp_path):
    for folder in ("megatron_kernels", "csrc"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    job = """
import pathlib, torch, megatron_kernels as mk
assert mk.backends.CSRC.samefile("csrc")
pathlib.Path("csrc/common/norm.h").write_text("#error from a later release")
with mk.use_backend("cuda-emulated"):
    print(mk.layer_norm(torch.tensor([0.0, 2.0]), 2, eps=0).tolist())
"""
    result = python(job, tmp_path)
    assert result.stdout.strip() == "[-1.0, 1.0]", result.stderr
