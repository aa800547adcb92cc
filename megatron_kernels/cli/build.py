"""Compile kernels into the cache ahead of time. It needs a compiler, but no GPU.

  megatron-kernels build --arch gfx90a --run pretrain_gpt.py ARGUMENTS

builds each op at that job's dtype and widths. What follows --run is what follows `run` in the job.

With no options it builds every op, width and mix of dtypes, which is thousands of small libraries.
--ops, --dtype and --width narrow that to what one model needs. A job that mixes bf16 with fp32
activations, as under autocast, needs --dtype bf16,fp32.
"""

import argparse
import contextlib
import sys
from functools import partial

import torch

from megatron_kernels import backends, jit, megatron, settings, torch_private
from megatron_kernels.backends import Backend, KernelSpec, Target
from megatron_kernels.checks import cases
from megatron_kernels.cli import options
from megatron_kernels.cli import run as run_command
from megatron_kernels.cli.main import command_parser
from megatron_kernels.cli.output import Progress, print_json
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.patching import Job, forks
from megatron_kernels.megatron.startup import ahead, arguments
from megatron_kernels.runtime.kernel import Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_list(parser, "--arch", "GPUs such as sm_90, gfx90a or pvc (default: those visible)")
    options.add_list(parser, "--dtype", "some of bf16, fp16, fp32 (default: all)")
    options.add_list(parser, "--width", "the hidden sizes and sequence lengths (default: all)")
    parser.add_argument(
        "--kernel",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--run",
        nargs=argparse.REMAINDER,
        help="build for the sizes of this job; comes last, with all that will follow `run`",
    )


def run(args: argparse.Namespace) -> int:
    with settings.ignoring(settings.NO_JIT):  # which is for jobs
        return _build(args)


def _build(args: argparse.Namespace) -> int:
    backend = options.backend(args.backend) or _implied(args.arch)
    targets = backend.build_targets(args.arch)
    find_specs = partial(_named if args.kernel else _of_workloads, args)
    if args.run is not None:
        find_specs = partial(of_run, _read_run(args))
    root, built = jit.library_root(), []
    for target in targets:
        specs = find_specs(backend, target)
        paths = backend.build(specs, target, Progress(f"{backend.name} {target.arch}"))
        built.append({"arch": target.arch, "libraries": paths})
        if not args.json:
            print(f"{len(paths)} kernels for {backend.name} {target.arch} are in {root}")
    if args.json:
        print_json({"backend": backend.name, "cache": root, "targets": built})
    return 0


def _of_workloads(args: argparse.Namespace, backend: Backend, target: Target) -> list[KernelSpec]:
    workloads, widths = options.workloads(args.ops), options.widths(args.width)
    dtypes = options.dtypes(args.dtype, list(cases.DTYPES))
    every = cases.every_kernel(workloads, dtypes, target, widths)
    return cases.record(every, backend, target).specs(backend, target)


def _read_run(args: argparse.Namespace) -> Job:
    if args.ops or args.dtype or args.width or args.kernel:
        raise SettingError("--run chooses the kernels; leave out --ops, --dtype, --width, --kernel")
    job = command_parser("run").parse_args(args.run)
    job.disable.append("launcher")  # no other rank will come
    run_command.prepare(job)
    if not (forks.fork_on_path() or forks.is_megatron_lm()):
        raise SettingError(
            "--run needs a script of Megatron-LM or Megatron-DeepSpeed. For any other job, give "
            "--ops, --dtype and --width"
        )
    megatron.start(run_command.options(job))
    with contextlib.redirect_stdout(sys.stderr):
        return Job(arguments.read(partial(run_command.start_script, job)))


def of_run(job: Job, backend: Backend, target: Target) -> list[KernelSpec]:
    return cases.record(ahead.cases_of(job, target), backend, target).specs(backend, target)


def _named(args: argparse.Namespace, backend: Backend, target: Target) -> list[KernelSpec]:
    if args.ops or args.dtype or args.width:
        raise SettingError("--kernel names whole kernels; leave out --ops, --dtype and --width")
    specs = []
    for name in args.kernel:
        try:
            specs.append(Problem.parse(name).resolve(backend, target)[0].spec)
        except ValueError:
            raise SettingError(
                f"--kernel has {name!r}, which is no kernel of this version. "
                "Copy the whole command from the error that named it"
            ) from None
    return list(dict.fromkeys(specs))


def _implied(archs: list[str]) -> Backend:
    """Returns the backend for these architectures, or else the one that torch was built for."""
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
    built_for = (torch.version.cuda, torch.version.hip, torch_private.built_for_xpu())
    for backend, native in zip(gpus, built_for, strict=True):
        if native:
            return backend
    raise SettingError(
        f"torch {torch.__version__} is for the CPU, so name the GPU to build for: "
        "pass --arch sm_90, gfx90a or pvc, or --backend cuda-emulated"
    )
