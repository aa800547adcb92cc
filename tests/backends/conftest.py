"""A clean environment, stand-ins for each build of torch, and a one-line kernel for each vendor."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron_kernels import backends, settings, torch_private

EXPORT = """
#define MK_EXPORT_KERNEL(value) \\
  extern "C" __attribute__((visibility("default"))) long answer() { return run(value); }
"""
LAUNCH_HEADERS = {
    "cuda/launch.cuh": """
#ifdef __CUDACC__
__global__ void kernel(int* out) { *out = MK_LANES; }
#endif
static long run(int value) { return value + MK_LANES; }
""",
    # Reports which runtime the library was bound to.
    "hip/launch.cuh": """
#include <hip/hip_runtime.h>
__global__ void kernel(int* out) { *out = MK_LANES; }
static long run(int) { return long(&hipGetDevice); }
""",
    "sycl/launch.h": """
#include <sycl/sycl.hpp>
static long run(int value) {
  long result = 0, *out = &result;
  sycl::queue queue(sycl::cpu_selector_v);
  queue.single_task([=] { *out = value + MK_LANES; }).wait();
  return result;
}
""",
}
PREAMBLE = """
import ctypes, os, sys, torch
from pathlib import Path
from megatron_kernels.backends import KernelSpec, get_backend

def load(name, arch):
    backend = type(get_backend(name))(Path(sys.argv[1]))
    library = backend.load(KernelSpec("tiny", "tiny.h", "100"), backend.build_targets([arch])[0])
    library.answer.restype = ctypes.c_long
    return library
"""


@pytest.fixture
def awkward(tmp_path):
    """A folder whose name breaks shells and ninja files."""
    folder = tmp_path / "it's $HOME: `id` é"
    folder.mkdir()
    return folder


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch, awkward):
    monkeypatch.setenv(settings.TOOLCHAINS, str(settings.toolchains_folder()))
    for name in set(settings.NAMES) - {settings.TOOLCHAINS, "CUDA_HOME", "ROCM_PATH", "TMPDIR"}:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(settings.CACHE, str(awkward / "cache"))
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(backends, "_override", None)


@pytest.fixture
def torch_build(monkeypatch):
    """Makes torch describe itself as a vendor's build, with GPUs of the given properties."""

    def pretend(cuda=None, hip=None, xpu=None, gpus=()):
        for name, version in {"cuda": cuda, "hip": hip, "xpu": xpu}.items():
            monkeypatch.setattr(torch.version, name, version or None, raising=False)
        monkeypatch.setattr(torch_private, "built_for_xpu", lambda: xpu is not None)
        for module, present in ((torch.cuda, cuda or hip), (torch.xpu, xpu is not None)):
            visible = [SimpleNamespace(**gpu) for gpu in gpus] if present else []
            monkeypatch.setattr(module, "device_count", visible.__len__)
            monkeypatch.setattr(module, "is_available", lambda visible=visible: bool(visible))
            monkeypatch.setattr(module, "current_device", lambda: 0)
            monkeypatch.setattr(
                module,
                "get_device_properties",
                lambda device, visible=visible: visible[device.index or 0],
            )

    return pretend


@pytest.fixture
def tiny_csrc(awkward):
    root = awkward / "csrc"
    for name, text in {"tiny.h": "", **LAUNCH_HEADERS}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + EXPORT if text else "")
    return root


@pytest.fixture
def tiny_backend(tiny_csrc):
    """A new backend of this name, over the one-line kernels."""
    return lambda name: type(backends.get_backend(name))(tiny_csrc)


@pytest.fixture
def new_process(tiny_csrc):
    """Runs code after `import torch`, since a vendor runtime cannot be unloaded again."""

    def run(code):
        result = subprocess.run(
            [sys.executable, "-c", PREAMBLE + code, tiny_csrc],
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run
