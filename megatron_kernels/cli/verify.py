"""Check on your own model that the kernels train what the fork's own code trains.

  megatron-kernels verify pretrain_gpt.py ARGUMENTS
  srun megatron-kernels verify pretrain_gpt.py ARGUMENTS       (or any launcher, as for `run`)

It takes a few steps as `run` would, the same steps with none of our kernels, and one in fp32. It
compares the losses, the gradients and the dropout, and saves and logs nothing. The exit status is
0 if they agree, 1 if they do not, and 3 if they could not be compared.
"""

import argparse
import contextlib
import dataclasses
import os
import shlex
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from typing import TextIO

import torch.distributed as dist

from megatron_kernels import messages
from megatron_kernels.cli import output
from megatron_kernels.cli import run as run_command
from megatron_kernels.distributed.failures import LoneFailure
from megatron_kernels.errors import MegatronKernelsError, SettingError
from megatron_kernels.megatron.verify import NOT_COMPARED, Report, verify

AGREE, DISAGREE = 0, 1
_SHOWN = 5  # parameters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=int,
        default=4,
        help="steps of each run; the first is not timed (default: 4)",
    )
    parser.add_argument("--no-fp32", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    run_command.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise SettingError(f"--steps is {args.steps}; it must be 1 or more")
    script, options = run_command.prepare(args), run_command.options(args)
    with _stdout_to_stderr() as real_stdout:
        try:
            start = partial(run_command.start_script, args)
            report = verify(options, start, script, args.steps, not args.no_fp32)
        except SettingError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, LoneFailure) or not isinstance(error, MegatronKernelsError):
                messages.say(traceback.format_exc())
            cause = error if isinstance(error, MegatronKernelsError) else repr(error)
            messages.say(f"megatron-kernels: error: verify could not compare: {cause}\n")
            return NOT_COMPARED
        if dist.get_rank() == 0:
            command = _command_without(args, report.at_fault) if report.at_fault else None
            with contextlib.redirect_stdout(real_stdout):
                if args.json:
                    verdict = {"passed": not report.failures, "command": command}
                    output.print_json({**verdict, **dataclasses.asdict(report)})
                else:
                    print(_format(report, command))
    dist.barrier()  # a launcher ends every rank as soon as one fails
    if not report.comparable:
        return NOT_COMPARED
    return DISAGREE if report.failures else AGREE


def _command_without(args: argparse.Namespace, fusions: list[str]) -> str:
    words = ["megatron-kernels", "run"]
    attention = "softmax" if "sdpa" in fusions else args.attention
    words += [f"--attention={attention}"] * bool(attention)
    words += [f"--workers={args.workers}"] * bool(args.workers)
    enabled = [name for name in run_command.options(args).enabled if name not in fusions]
    lists = {"enable": [",".join(sorted(enabled))] * bool(enabled), "trust": args.trust}
    for option, given in {**lists, "disable": [*args.disable, ",".join(fusions)]}.items():
        words += [f"--{option}={names}" for names in given]
    return shlex.join([*words, *args.script])


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[TextIO]:
    """Redirects file descriptor 1 to stderr for good, and yields the real stdout.

    It is never restored, since libraries still print while the process ends.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as real_stdout:
        os.dup2(2, 1)
        yield real_stdout


def _format(report: Report, command: str | None) -> str:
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
        ["gradient", "rank", "unfused", "fused", "bound", "scale", "bound"],
        (
            [p.name, p.rank, "" if p.unfused_difference is None else f"{p.unfused_difference:.3%}"]
            + [f"{x:.3%}" for x in (p.difference, p.difference_bound, p.scale, p.scale_bound)]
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
    count = (
        f"{report.beyond_bound} of {report.compared} gradients are beyond a bound. "
        f"The worst, by their distance from the {report.reference} run:"
    )
    word = "FAILED" if report.comparable else "NOT COMPARED"
    verdicts = [f"{word}: {failure}" for failure in report.failures] or ["PASSED"]
    verdict = "\n".join([*report.notes, *verdicts])
    if command:
        verdict += f"\nAt fault: {', '.join(report.at_fault)}. It passes without, so train with:\n"
        verdict += f"  {command}"
    elif report.failures and report.comparable:
        verdict += "\nNo fusion is at fault: it fails with all of them switched off, too."
    if not report.fused.launches:
        verdict += "\nNone of our kernels ran, so this says nothing of them."
    parts = f"{title}, backend {report.backend}", losses, f"{count}\n{gradients}", costs, verdict
    return "\n\n".join(parts)
