"""Finds the fastest correct schedule for each kernel of a case, on the device at hand."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from megatron_kernels.backends import Backend, tuning
from megatron_kernels.backends.schedules import Schedule
from megatron_kernels.bench.timing import Timer
from megatron_kernels.checks import accuracy, cases
from megatron_kernels.checks.cases import Case
from megatron_kernels.errors import BuildError, LaunchError
from megatron_kernels.runtime import kernel, prebuild

_WORTHWHILE = 0.98  # of the default's time; a smaller gain may be noise


class Outcome(NamedTuple):
    problem: str
    default: Schedule
    winner: Schedule
    microseconds: dict[str, float]  # of each schedule that passed
    rejected: dict[str, str]  # why each of the others did not


def tune(case: Case, backend: Backend, timer: Timer, done: set[str]) -> Iterator[Outcome]:
    """Stores each winner as it is found. Problems in `done` are skipped, and new ones added."""
    target = backend.target(timer.device)
    forward, backward = cases.record([case], backend, target).requests
    for request in (forward, backward):
        if request.problem in done:
            continue
        done.add(request.problem)
        _compile_together(case, request)
        times, rejected = {}, {}
        for schedule in request.schedules:
            with _using(request.problem, schedule):
                if reason := _fault(case, timer):
                    rejected[str(schedule)] = reason
                else:
                    times[schedule] = _time(case, timer, backward=request is backward)
        default = request.schedules[0]
        if not times:
            raise LaunchError(
                f"no schedule of {request.problem} works on this device: "
                f"{rejected[str(default)]}. Run `megatron-kernels test`"
            )
        winner = min(times, key=lambda s: times[s] * (_WORTHWHILE if s == default else 1))
        tuning.store(backend, target, {request.problem: winner})
        microseconds = {str(schedule): seconds * 1e6 for schedule, seconds in times.items()}
        yield Outcome(request.problem, default, winner, microseconds, rejected)


def _compile_together(case: Case, request: prebuild.Request) -> None:
    everything = prebuild.Recording()
    for schedule in request.schedules:
        with _using(request.problem, schedule):
            everything.requests |= cases.record([case], request.backend, request.target).requests
    with contextlib.suppress(BuildError):  # each is tried again alone, and rejected with its error
        everything.build()


@contextlib.contextmanager
def _using(problem: str, schedule: Schedule) -> Iterator[None]:
    kernel.forget_instances()
    try:
        with tuning.trial(problem, schedule):
            yield
    finally:
        kernel.forget_instances()


def _fault(case: Case, timer: Timer) -> str:
    # On a GPU, enough rows that a persistent block takes several; few enough for fp64 on a CPU.
    cols = case.shape[-1]
    rows = 7 if timer.device.type == "cpu" else max(7, 2**20 // cols) | 1
    try:
        found = accuracy.worst(
            accuracy.check(case._replace(shape=(2, 2, rows, cols)), timer.device)
        )
    except (BuildError, LaunchError) as error:
        return str(error).splitlines()[0]
    return "" if found.passed else f"{found.tensor}: error {found.error:.1e} > {found.bound:.1e}"


def _time(case: Case, timer: Timer, backward: bool) -> float:
    inputs = case.workload.inputs(case.maker(timer.device))
    if backward:
        return timer.backward(lambda: case.forward(inputs), list(cases.trainable(inputs).values()))
    return timer.seconds(lambda: case.forward(inputs))
