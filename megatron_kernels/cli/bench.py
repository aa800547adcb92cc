"""Time the kernels against the memory limit, beside torch and, if installed, Liger and apex.

The limit is the least bytes that an op must move, over the bandwidth of a large copy on the same
device. --tune instead tries each valid schedule, and stores the fastest correct ones in the cache.
It skips the kernels that it has tuned before.
"""

import argparse
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_kernels import backends, settings
from megatron_kernels.backends import Backend, tuning
from megatron_kernels.bench import plot, sizes, timing, tune
from megatron_kernels.bench.measure import OURS, Measurement, measure
from megatron_kernels.bench.peers import PEERS
from megatron_kernels.checks import cases, hardware
from megatron_kernels.checks.cases import Case
from megatron_kernels.cli import options
from megatron_kernels.cli.output import Progress, plural, print_json, table
from megatron_kernels.errors import MegatronKernelsError, SettingError

_ON_CPU = "No GPU was timed: these figures are a CPU's, and say nothing of the kernels' speed."
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    options.add_list(parser, "--dtype", "some of bf16, fp16, fp32 (default: bf16)")
    options.add_list(parser, "--width", "row widths (default: those of common models)")
    options.add_list(parser, "--peers", f"none, or some of {', '.join(PEERS)} (default: all)")
    parser.add_argument("--mib", type=float, help=argparse.SUPPRESS)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--plot", nargs="?", const="bench.png", type=Path, metavar="FILE", help="draw the results"
    )
    mode.add_argument("--tune", action="store_true", help="find and store the best schedules")
    parser.add_argument("--retune", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--minutes", type=float, help="with --tune, stop after about this long")


def run(args: argparse.Namespace) -> int:
    if not args.tune and (args.retune or args.minutes is not None):
        raise SettingError("--retune and --minutes are options of --tune; give that too")
    allowed = math.inf if args.minutes is None else options.seconds(args.minutes)
    deadline = time.monotonic() + allowed
    backend = options.backend(args.backend) or hardware.runnable_backend()
    device = hardware.device_for(backend)
    on_gpu = device.type != "cpu"
    mib = (timing.GPU_MIB if on_gpu else 0.125) if args.mib is None else args.mib
    if not 0 < mib <= 2**20:
        raise SettingError(f"--mib is {mib}; it must be a positive size, such as 256")
    widths = options.widths(args.width)
    selected = [
        sizes.case_of_size(workload, cols, dtype, mib)
        for workload in options.workloads(args.ops)
        for dtype in options.dtypes(args.dtype, [torch.bfloat16])
        for cols in widths or sizes.default_widths(workload)[: None if on_gpu else 1]
        if cols >= workload.least_width
    ]
    peers = _peers(args.peers, on_gpu)
    if args.plot:
        _check_can_plot(args.plot)
    if backend.compiled and not args.tune:
        cases.record(selected, backend, backend.target(device)).build(Progress("compiling"))

    about = {"backend": backend.name, "device": backend.device_name(device), "on_gpu": on_gpu}
    try:
        with backends.use_backend(backend.name):
            timer = timing.Timer(device, mib)
            about |= {"torch": torch.__version__, "copy_gb_per_second": timer.copy_bandwidth / 1e9}
            if args.tune:
                _tune(selected, backend, timer, about, args, deadline)
            else:
                _bench(selected, timer, peers, about, args)
    except torch.cuda.OutOfMemoryError:
        raise SettingError(f"{device} ran out of memory; pass a --mib below {mib:g}") from None
    if not on_gpu and not args.json:
        print(_ON_CPU)
    return 0


def _peers(given: list[str], on_gpu: bool) -> list[str]:
    words = settings.words(" ".join(given)) or (list(PEERS) if on_gpu else ["eager"])
    names = [settings.choose("--peers", word, ["none", *PEERS]) for word in words]
    return [name for name in PEERS if name in names]


def _check_can_plot(path: Path) -> None:
    """Raises SettingError if the plot could not be written, before minutes are spent on timing."""
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise SettingError(f"--plot is {path}; it must end in {', '.join(_PLOT_FORMATS)}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SettingError(f"--plot is {path}, which cannot be written; choose another file")


def _plot(results: Sequence[Measurement], title: str, path: Path) -> None:
    try:
        plot.draw(results, title).savefig(path)
    except OSError as error:
        raise MegatronKernelsError(f"cannot write to {path}: {error.strerror}") from None


def _bench(
    selected: Sequence[Case],
    timer: timing.Timer,
    peers: Sequence[str],
    about: dict[str, Any],
    args: argparse.Namespace,
) -> None:
    results: list[Measurement] = []
    progress = Progress("timing")
    for done, case in enumerate(selected, 1):
        results += measure(case, timer, peers)
        progress(done, len(selected))
    host = timing.host_microseconds(timer.device, torch.bfloat16) if about["on_gpu"] else {}
    title = "{device}, {backend} backend, torch {torch}; copy {copy_gb_per_second:.0f} GB/s"
    if args.json:
        print_json({**about, "host_microseconds": host, "results": [r._asdict() for r in results]})
    else:
        print(title.format(**about), "Peers are in percent of the limit too.\n", sep="\n")
        print(_results_table(results))
        for reason in dict.fromkeys(
            f"{r.implementation}: {r.refused}" for r in results if r.refused
        ):
            print(f"- {reason}")
        for name in dict.fromkeys(f"{r.implementation}'s {r.op}" for r in results if r.joint):
            print(f"- {name} finds its gradient in forward: its figure is of both passes together")
        for name, microseconds in host.items():
            print(f"Host time of a tiny {name} with grad: {microseconds:.1f} us")
    if args.plot:
        _plot(results, title.format(**about), args.plot)


def _results_table(results: Sequence[Measurement]) -> str:
    peers = [name for name in dict.fromkeys(r.implementation for r in results) if name != OURS]
    percent = {r[:5]: r.percent_of_limit for r in results}
    rows = []
    for r in (result for result in results if result.implementation == OURS):
        theirs = (percent.get((*r[:3], peer, r.direction)) for peer in peers)
        percents = ["-" if p is None else f"{p:.0f}%" for p in (r.percent_of_limit, *theirs)]
        speed = [f"{r.microseconds:.1f}", f"{r.gb_per_second:.1f}"]
        rows.append([r.op, r.dtype, r.shape[-1], r.direction, *speed, *percents])
    return table(["op", "dtype", "width", "pass", "us", "GB/s", "limit", *peers], rows)


def _tune(
    selected: Sequence[Case],
    backend: Backend,
    timer: timing.Timer,
    about: dict[str, Any],
    args: argparse.Namespace,
    deadline: float,
) -> None:
    target = backend.target(timer.device)
    tasks = tune.tasks(selected, backend, target)
    stored = {} if args.retune else tuning.stored(backend, target)
    # A name that is no longer among a kernel's schedules is of no use.
    due = [
        t for t in tasks if stored.get(t.request.problem) not in set(map(str, t.request.schedules))
    ]
    outcomes: list[tune.Outcome] = []
    progress = Progress("tuning")
    for task in due:
        if time.monotonic() > deadline or not (outcome := tune.tune(task, timer, deadline)):
            break
        outcomes.append(outcome)
        progress(len(outcomes), len(due))
    kept = [task.request.problem for task in tasks if task not in due]
    left = [task.request.problem for task in due[len(outcomes) :]]
    path = tuning.path_for(backend, target)
    if args.json:
        names = [{"default": str(o.default), "winner": str(o.winner)} for o in outcomes]
        tuned = [o._asdict() | named for o, named in zip(outcomes, names, strict=True)]
        print_json({**about, "file": path, "tuned": tuned, "already_tuned": kept, "left": left})
        return
    if outcomes:
        _print_outcomes(outcomes)
    if kept:
        print(f"Skipped {plural(len(kept), 'kernel')} with a stored winner; --retune does not")
    if left:
        print(f"Out of time with {plural(len(left), 'kernel')} left; run this again to go on")
    if outcomes or kept:
        print(f"The winners are in {path}")


def _print_outcomes(outcomes: Sequence[tune.Outcome]) -> None:
    rows = []
    for problem, default, winner, microseconds, _ in outcomes:
        before, after = (microseconds.get(str(s), math.nan) for s in (default, winner))
        rows.append([problem, default, f"{before:.1f}", winner, f"{after:.1f}", len(microseconds)])
    print(table(["kernel", "default", "us", "winner", "us", "timed"], rows))
    for outcome in outcomes:
        for schedule, reason in outcome.rejected.items():
            print(f"- rejected {schedule} for {outcome.problem}: {reason}")
