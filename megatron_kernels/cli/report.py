"""Test and time the kernels on this GPU within a time limit, and write a report to share.

In order: the self-test, streams and graph replay, the kernels of a training step beside their
peers, host time, and the other sizes. Run again with the same --out, it goes on where it stopped.
The report names no host, user or path. The exit status is 1 if one of our kernels failed.
"""

import argparse
import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_kernels import messages, settings
from megatron_kernels.cli import options
from megatron_kernels.cli.output import print_json
from megatron_kernels.errors import SettingError
from megatron_kernels.report import folder, supervisor, text, worker
from megatron_kernels.report.results import Report

# Of the time limit, to stop the worker, write the files and exit.
_SPARE_SHARE, _MOST_SPARE_SECONDS = 0.1, 10
_REDRAW_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    parser.add_argument(
        "--minutes", type=float, default=10, help="the time limit (default: %(default)s)"
    )
    parser.add_argument(
        "--out",
        default="gpu-report",
        metavar="DIR",
        help="the folder for report.json, report.md and report.svg (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    allowed = options.seconds(args.minutes)
    deadline = time.monotonic() + allowed - min(_SPARE_SHARE * allowed, _MOST_SPARE_SECONDS)
    if problems := settings.problems():
        raise SettingError(problems[0])
    backend = options.backend(args.backend)
    job = worker.Job(
        backend.name if backend else None, [w.name for w in options.workloads(args.ops)]
    )
    out = Path(os.path.expanduser(args.out))
    say = _say_on_stderr if args.json else functools.partial(print, flush=True)

    with folder.opened(out) as report, _exit_on_sigterm():
        _fill(report, job, out, deadline, say)
    if not report.environment:
        raise SettingError(f"the kernels could not start in {args.minutes:g} minutes; allow more")
    if args.json:
        print_json(report.to_json())
    else:
        print("", *text.verdict(report), sep="\n")
        for note in text.skipped(report):
            print(f"Skipped {note}")
        again = " Run this again to go on." * bool(report.skipped)
        print(f"The report is {out / folder.PAGE}.{again}")
    return 1 if report.faults else 0


def _fill(
    report: Report, job: worker.Job, out: Path, deadline: float, say: Callable[[str], None]
) -> None:
    began, earlier_seconds = time.monotonic(), report.seconds
    drawn = None
    steps = supervisor.run(report, job, deadline)
    try:
        for name in steps:
            now = time.monotonic()
            report.seconds = earlier_seconds + now - began
            if drawn is None:
                left = f"{len(report.skipped)} of {len(report.planned)} steps to do"
                say(f"{text.title(report)}. {left}")
            # The data are saved before a result is shown, so that what was seen is never lost.
            if drawn is None or now - drawn > _REDRAW_SECONDS:
                drawn = now
                folder.save_data_and_page(out, report)
            else:
                folder.save_data(out, report)
            if name is not None:
                say(text.line(name, report.results[name]))
    finally:
        steps.close()
        if drawn is not None:
            report.seconds = earlier_seconds + time.monotonic() - began
            folder.save_all(out, report)


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, so that the files are saved when a scheduler ends the job."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(worker.STOPPED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _say_on_stderr(line: str) -> None:
    messages.say(f"{line}\n")
