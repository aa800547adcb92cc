"""Check on your own model that the kernels train what the fork's own code trains.

  megatron-kernels verify pretrain_gpt.py ARGUMENTS
  srun megatron-kernels verify pretrain_gpt.py ARGUMENTS       (or any launcher, as for `run`)

It takes a few steps twice, with dropout off: as `run` would, and with none of our kernels. It
compares the losses and the gradients, and saves and logs nothing. The exit status is 0 or 1.
"""

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import torch.distributed as dist

from megatron_kernels.cli import output
from megatron_kernels.cli import run as run_command
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.verify import Report, verify

_SHOWN = 5  # parameters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=int,
        default=4,
        help="steps of each run; the first is not timed (default: 4)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    run_command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise SettingError(f"--steps is {args.steps}; it must be 1 or more")
    script = next((word for word in args.script if word != "--"), None)
    if script is None:
        raise SettingError("name the script, as in `megatron-kernels verify pretrain_gpt.py`")
    with _stdout_to_stderr() as real_stdout:
        report = verify(lambda: run_command.run(args), Path(script), args.steps)
        if dist.get_rank() == 0:
            with contextlib.redirect_stdout(real_stdout):
                if args.json:
                    output.print_json({"passed": not report.failures, **dataclasses.asdict(report)})
                else:
                    print(_format(report))
    dist.barrier()  # a launcher ends every rank as soon as one fails
    return 1 if report.failures else 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[TextIO]:
    """For good, and for compiled code too: libraries still print while the process ends."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as real_stdout:
        os.dup2(2, 1)
        yield real_stdout


def _format(report: Report) -> str:
    bounds = report.bounds
    title = f"{report.device}, {output.plural(report.ranks, 'rank')}, {report.dtype}"
    losses = output.table(
        ["step", "unfused loss", "fused loss", "difference", "bound"],
        (
            [i, f"{s.unfused:.6f}", f"{s.fused:.6f}", f"{s.difference:.3%}", f"{bounds.loss:.3%}"]
            for i, s in enumerate(report.steps, start=1)
        ),
    )
    if norm := report.gradient_norm:
        losses += (
            f"\n\nThe first gradient norm: {norm.unfused:.4f} unfused, {norm.fused:.4f} fused, "
            f"{norm.difference:.3%} apart, of {bounds.norm:.3%} allowed."
        )
    gradients = output.table(
        ["gradient", "rank", "difference", "bound", "scale", "bound"],
        (
            [p.name, p.rank]
            + [f"{x:.3%}" for x in (p.difference, bounds.difference, p.scale, p.scale_bound)]
            for p in report.parameters[:_SHOWN]
        ),
    )
    runs = report.unfused, report.fused
    costs = output.table(
        ["", "unfused", "fused"],
        [
            ["step, ms", *(f"{run.step_ms:.1f}" for run in runs)],
            ["peak memory, GiB", *(f"{run.peak_gib:.2f}" for run in runs)],
            ["launches of our kernels", *(run.launches for run in runs)],
        ],
    )
    count = f"{report.beyond_bound} of {report.compared} gradients are beyond a bound. The worst:"
    verdict = "\n".join(f"FAILED: {failure}" for failure in report.failures) or "PASSED"
    if not report.fused.launches:
        verdict += "\nNone of our kernels ran, so this says nothing of them."
    parts = f"{title}, backend {report.backend}", losses, f"{count}\n{gradients}", costs, verdict
    return "\n\n".join(parts)
