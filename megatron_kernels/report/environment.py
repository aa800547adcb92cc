"""What a report says about where it ran. Nothing here names a host, a user or a folder."""

import contextlib
import hashlib
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import torch

import megatron_kernels
from megatron_kernels import jit, settings
from megatron_kernels.backends import CSRC, Backend, tuning
from megatron_kernels.errors import BuildError
from megatron_kernels.report.privacy import scrub

_PEER_PACKAGES = ("triton", "liger-kernel", "apex")
_DRIVERS = ("nvidia", "amdgpu", "i915", "xe")


def of_results(backend: Backend, device: torch.device) -> dict[str, Any]:
    """Returns the facts that decide a report's results, which must match to continue it."""
    target = backend.target(device)
    try:
        compiler = scrub(backend.find_compiler(target).version)
    except BuildError:
        compiler = "none: from the cache"
    return {
        "device": backend.device_name(device),
        "on_gpu": device.type != "cpu",
        "backend": backend.name,
        "arch": target.arch,
        "lanes": target.lanes,
        "version": megatron_kernels.__version__,
        "sources": _digest(jit.read_tree(CSRC)),
        "tuning": _describe_tuning(tuning.stored(backend, target)),
        "torch": str(torch.__version__),
        "runtime": torch.version.hip or torch.version.cuda or backend.runtime_version(),
        "compiler": compiler,
        "compiler_variables": scrub(" ".join(map("=".join, backend.variables().items()))),
    }


def of_machine(device: torch.device) -> dict[str, Any]:
    """Returns the facts that may differ between the runs of one report, as on another node."""
    found: dict[str, Any] = {
        "python": platform.python_version(),
        "cpu": platform.machine(),
        "compile_jobs": settings.max_jobs(),
    }
    if device.type != "cpu":
        memory = getattr(torch, device.type).get_device_properties(device).total_memory
        found["memory_gib"] = round(memory / 2**30)
        for driver in _DRIVERS:
            with contextlib.suppress(OSError):
                version = Path("/sys/module", driver, "version").read_text().strip()
                found[f"{driver}_driver"] = scrub(version)
    for package in _PEER_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def _describe_tuning(winners: dict[str, str]) -> str:
    return f"{len(winners)} kernels, {_digest(winners)}" if winners else "none"


def _digest(entries: dict[str, Any]) -> str:
    return hashlib.sha256(ascii(sorted(entries.items())).encode()).hexdigest()[:8]
