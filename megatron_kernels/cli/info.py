"""Show the devices, the backend that each gets and why, the toolchains and the cache.

The exit status is 1 if a setting or the cache cannot be used. A missing compiler is no such
fault, since the cache may hold all that a job needs.
"""

import argparse
import os
import platform
from typing import Any

import torch

import megatron_kernels
from megatron_kernels import backends, jit, settings, torch_private
from megatron_kernels.backends import tuning
from megatron_kernels.cli import output
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.jit import cache, inventory, ninja

_GPU_BACKENDS = ("cuda", "hip", "sycl")
# One backend for each compiler, with an architecture to look it up for.
_TOOLCHAINS = {
    "cuda": ("cuda", "sm_90"),
    "hip": ("hip", "gfx90a"),
    "sycl": ("sycl", "spir64"),
    "emulator": ("cuda-emulated", "sm_90"),
}

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    problems = settings.problems()
    gpus = [(name, gpu) for name in _GPU_BACKENDS for gpu in backends.get_backend(name).devices()]
    report: Report = {
        "version": megatron_kernels.__version__,
        "python": platform.python_version(),
        "torch": {"version": str(torch.__version__), "built_for": _torch_built_for()},
        "devices": [
            _device(backends.get_backend(name), device, problems)
            for name, device in gpus or [("torch", torch.device("cpu"))]
        ],
        "toolchains": [*map(_toolchain, _TOOLCHAINS), _ninja()],
        "cache": _cache(problems),
        "settings": {name: os.environ[name] for name in settings.NAMES if settings.text(name)},
    }
    report["problems"] = list(dict.fromkeys(problems))
    if args.json:
        output.print_json(report)
    else:
        print(_describe(report))
    return 1 if problems else 0


def _torch_built_for() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    if torch.version.cuda:
        return f"CUDA {torch.version.cuda}"
    if torch_private.built_for_xpu():
        return f"XPU {backends.get_backend('sycl').runtime_version()}".strip()
    return "CPU"


def _device(native: backends.Backend, device: torch.device, problems: list[str]) -> Report:
    report: Report = {"device": str(device), "name": native.device_name(device)}
    try:
        backend = backends.backend_for(device)
        target = backend.target(device) if backend.compiled else None
        report |= {
            "backend": backend.name,
            "arch": target and target.arch,
            "lanes": target and target.lanes,
            "why": backends.explain_choice(device),
        }
    except MegatronKernelsError as error:
        problems.append(str(error))
        report |= dict.fromkeys(("backend", "arch", "lanes", "why"))
    return report


def _toolchain(name: str) -> Report:
    backend_name, arch = _TOOLCHAINS[name]
    backend = backends.get_backend(backend_name)
    report: Report = {"name": name, "path": None, "version": None, "problem": None}
    try:
        compiler = backend.find_compiler(backend.targets_named(arch)[0])
        report |= {"path": compiler.command[0], "version": compiler.version}
        backend.check_compiler(compiler)
    except MegatronKernelsError as error:
        report["problem"] = str(error)
    return report


def _ninja() -> Report:
    report: Report = {"name": "ninja", "path": None, "version": None, "problem": None}
    try:
        report["path"] = ninja.find_ninja()
        report["version"] = jit.Compiler((report["path"],), remedy="").version
    except MegatronKernelsError as error:
        report["problem"] = str(error)
    return report


def _cache(problems: list[str]) -> Report | None:
    try:
        root = jit.cache_root()
    except MegatronKernelsError as error:
        problems.append(str(error))
        return None
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    return {
        "folder": root,
        "writable": os.access(nearest, os.W_OK),
        "libraries": sum(len(entry.libraries()) for entry in cache.entries(root)),
        "tuning_files": len(inventory.tuning_files(root)),
        "damaged_tuning": tuning.damaged(inventory.tuning_files(root)),
    }


def _describe(report: Report) -> str:
    built_for = report["torch"]["built_for"]
    columns = ("device", "name", "backend", "arch", "why")
    devices = [[device[column] or "-" for column in columns] for device in report["devices"]]
    parts = [
        f"megatron-kernels {report['version']}, Python {report['python']}, "
        f"torch {report['torch']['version']} built for {built_for}",
        output.table(columns, devices),
    ]
    if report["devices"][0]["device"] == "cpu":
        parts[-1] += "\nNo GPU: " + (
            "this torch supports none" if built_for == "CPU" else "torch sees none on this node"
        )
    tools = [line for tool in report["toolchains"] for line in _describe_toolchain(tool)]
    parts.append("\n".join(["Toolchains:", *tools]))
    if found := report["cache"]:
        parts.append(
            f"Cache: {found['folder']} ({'writable' if found['writable'] else 'read-only'}), "
            f"{output.plural(found['libraries'], 'library', 'libraries')}, "
            f"{output.plural(found['tuning_files'], 'tuning file')}"
        )
        for name, reason in found["damaged_tuning"].items():
            parts[-1] += f"\n  {name} is damaged: {reason}"
    if report["settings"]:
        lines = [f"  {name}={value}" for name, value in report["settings"].items()]
        parts.append("\n".join(["Settings:", *lines]))
    return "\n\n".join(parts + [f"Problem: {problem}" for problem in report["problems"]])


def _describe_toolchain(tool: Report) -> list[str]:
    lines = [f"{tool['path']} ({tool['version']})"] if tool["path"] else []
    lines += (tool["problem"] or "").splitlines()
    return [f"  {'' if index else tool['name']:<10}{line}" for index, line in enumerate(lines)]
