"""Test the kernels on this machine, forward and backward, against fp64.

With no GPU it tests the CUDA sources in the emulator. Under torchrun, srun, mpiexec or deepspeed
it is a cluster preflight: each rank tests its own device and the collectives.
"""

import argparse
from collections.abc import Sequence

import torch

from megatron_kernels import backends
from megatron_kernels.backends import Backend
from megatron_kernels.checks import accuracy, cases, hardware
from megatron_kernels.checks.accuracy import Finding
from megatron_kernels.checks.cases import Case
from megatron_kernels.cli import options, preflight
from megatron_kernels.cli.output import Progress, print_json, table
from megatron_kernels.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    parser.add_argument("--quick", action="store_true", help="test one shape and dtype of each op")
    parser.add_argument("--timeout", type=float, default=900, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < 1e9:
        raise SettingError(f"--timeout is {args.timeout}; it must be a positive number of seconds")
    chosen = options.backend(args.backend)
    selected = cases.self_test(options.workloads(args.ops), quick=args.quick)
    if preflight.under_launcher():
        return preflight.run_preflight(
            lambda device: _failures(selected, chosen, device),
            timeout=args.timeout,
            as_json=args.json,
        )

    backend = chosen or hardware.runnable_backend()
    device = hardware.device_for(backend)
    selected, findings = _check_all(selected, backend, device, show_progress=True)
    rows = [
        {"op": case.workload.name, "dtype": case.dtype_name, "shape": case.shape_name}
        | finding._asdict()
        | {"passed": finding.passed}
        for case, finding in zip(selected, findings, strict=True)
    ]
    failed = sum(not finding.passed for finding in findings)
    where = backend.device_name(device)
    if args.json:
        about = {"backend": backend.name, "device": where, "emulated": backend.emulated}
        print_json({**about, "passed": not failed, "results": rows})
    else:
        _print_table(selected, findings)
        print(f"\n{len(rows) - failed} passed, {failed} failed: {backend.name} backend, {where}")
        if backend.compiled and backend.device_type == "cpu":
            print("No GPU was tested: these kernels ran on the CPU.")
    return 1 if failed else 0


def _check_all(
    selected: Sequence[Case], backend: Backend, device: torch.device, show_progress: bool
) -> tuple[list[Case], list[Finding]]:
    """Returns the cases as they were sized for the device, and the worst finding of each."""
    if backend.compiled:
        recorded = cases.record(selected, backend, backend.target(device))
        recorded.build(Progress("compiling") if show_progress else None)
    selected = [cases.filling(case, backend, device) for case in selected]
    findings, progress = [], Progress("testing")
    with backends.use_backend(backend.name):
        for case in selected:
            findings.append(accuracy.worst(accuracy.check(case, device)))
            if show_progress:
                progress(len(findings), len(selected))
    return selected, findings


def _failures(selected: Sequence[Case], chosen: Backend | None, device: torch.device) -> list[str]:
    backend = chosen or hardware.runnable_backend()
    if backend.compiled and backend.device_type != device.type:
        device = hardware.device_for(backend)
    selected, findings = _check_all(selected, backend, device, show_progress=False)
    return [
        f"{case}: {finding}"
        for case, finding in zip(selected, findings, strict=True)
        if not finding.passed
    ]


def _print_table(selected: Sequence[Case], findings: Sequence[Finding]) -> None:
    rows = [
        (
            *(case.workload.name, case.dtype_name, case.shape_name, finding.tensor),
            *(f"{finding.error:.2e}", f"{finding.bound:.2e}", "ok" if finding.passed else "FAILED"),
        )
        for case, finding in zip(selected, findings, strict=True)
    ]
    print(table(["op", "dtype", "shape", "worst", "error", "bound", "result"], rows))
