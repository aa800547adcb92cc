"""Compile kernels into the cache ahead of time. It needs a compiler, but no GPU.

With no options it builds every op, dtype and width, which is over 1500 small libraries.
--ops, --dtype and --width narrow that to what one model needs.
"""

import argparse

import torch

from megatron_kernels import backends, jit
from megatron_kernels.backends import Backend
from megatron_kernels.checks import cases
from megatron_kernels.cli import options
from megatron_kernels.cli.output import Progress, print_json
from megatron_kernels.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_list(parser, "--arch", "such as sm_90, gfx90a or pvc (default: the visible GPUs)")
    options.add_list(parser, "--dtype", "some of bf16, fp16, fp32 (default: all)")
    options.add_list(parser, "--width", "the hidden sizes and sequence lengths (default: all)")


def run(args: argparse.Namespace) -> int:
    workloads, widths = options.workloads(args.ops), options.widths(args.width)
    dtypes = options.dtypes(args.dtype, list(cases.DTYPES))
    backend = options.backend(args.backend) or _implied(args.arch)
    built = []
    for target in backend.build_targets(args.arch):
        every = cases.every_kernel(workloads, dtypes, target, widths)
        specs = cases.record(every, backend, target).specs(backend, target)
        paths = backend.build(specs, target, Progress(f"{backend.name} {target.arch}"))
        built.append({"arch": target.arch, "libraries": paths})
        if not args.json:
            print(
                f"{len(paths)} kernels for {backend.name} {target.arch} are in {jit.cache_root()}"
            )
    if args.json:
        print_json({"backend": backend.name, "cache": jit.cache_root(), "targets": built})
    return 0


def _implied(archs: list[str]) -> Backend:
    """The vendor whose architectures these are, or else the one that torch was built for."""
    gpus = [backends.get_backend(name) for name in ("cuda", "hip", "sycl")]
    if archs and archs != ["native"]:
        reasons = []
        for backend in gpus:
            try:
                backend.build_targets(archs)
                return backend
            except SettingError as reason:
                reasons.append(str(reason))
        raise SettingError("\n".join(reasons))
    built_for = (torch.version.cuda, torch.version.hip, torch.xpu._is_compiled())
    for backend, native in zip(gpus, built_for, strict=True):
        if native:
            return backend
    raise SettingError(
        f"torch {torch.__version__} is for the CPU, so name the GPU to build for: "
        "pass --arch sm_90, gfx90a or pvc, or --backend cuda-emulated"
    )
