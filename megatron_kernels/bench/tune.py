"""Finds the fastest correct schedule for each kernel of some cases, on the device at hand."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from megatron_kernels.backends import Backend, Target, tuning
from megatron_kernels.backends.schedules import Schedule
from megatron_kernels.bench.timing import Timer
from megatron_kernels.checks import accuracy, cases
from megatron_kernels.checks.cases import Case
from megatron_kernels.errors import BuildError, LaunchError
from megatron_kernels.runtime import kernel, prebuild

_WORTHWHILE = 0.98  # of the default's time; a smaller gain may be noise


class Task(NamedTuple):
    """One kernel to tune, and the case that it is timed on."""

    request: prebuild.Request
    case: Case
    backward: bool


class Outcome(NamedTuple):
    problem: str
    default: Schedule
    winner: Schedule
    microseconds: dict[str, float]  # of each schedule that passed
    rejected: dict[str, str]  # why each of the others did not


def tasks(selected: Iterable[Case], backend: Backend, target: Target) -> list[Task]:
    """Returns a task for each entry of a tuning file that these cases use."""
    found: dict[str, Task] = {}
    for case in selected:
        forward = cases.record([case], backend, target, backward=False).requests
        for request in cases.record([case], backend, target).requests:
            found.setdefault(request.problem, Task(request, case, request not in forward))
    return list(found.values())


def tune(task: Task, timer: Timer, deadline: float) -> Outcome | None:
    """Checks and times a kernel's schedules, and stores the fastest correct one.

    If `time.monotonic` passes the deadline first, it stores nothing and returns None.
    """
    request = task.request
    _compile_together(task)
    checker = accuracy.Checker(_case_to_check(task, timer), timer.device)
    times, rejected = {}, {}
    for schedule in request.schedules:
        if time.monotonic() > deadline:
            return None
        with _using(request.problem, schedule):
            if reason := _fault(checker):
                rejected[str(schedule)] = reason
            else:
                times[schedule] = _time(task, timer)
    default = request.schedules[0]
    if not times:
        raise LaunchError(
            f"no schedule of {request.problem} works on this device: "
            f"{rejected[str(default)]}. Run `megatron-kernels test`"
        )
    winner = min(times, key=lambda s: times[s] * (_WORTHWHILE if s == default else 1))
    tuning.store(request.backend, request.target, {request.problem: winner})
    microseconds = {str(schedule): seconds * 1e6 for schedule, seconds in times.items()}
    return Outcome(request.problem, default, winner, microseconds, rejected)


def _compile_together(task: Task) -> None:
    request, everything = task.request, prebuild.Recording()
    for schedule in request.schedules:
        with _using(request.problem, schedule):
            recorded = cases.record([task.case], request.backend, request.target)
            everything.requests |= recorded.requests
    with contextlib.suppress(BuildError):  # each is tried again alone, and rejected with its error
        everything.build()


def _case_to_check(task: Task, timer: Timer) -> Case:
    """Returns a case small enough for fp64 on a CPU that fills the device under any schedule."""
    request, cols = task.request, task.case.shape[-1]
    rows = 7 if timer.device.type == "cpu" else max(7, 2**18 // cols) | 1
    case = task.case._replace(shape=(2, 2, rows, cols))
    for schedule in request.schedules if task.backward else ():
        with _using(request.problem, schedule), contextlib.suppress(BuildError, LaunchError):
            case = cases.filling(case, request.backend, timer.device)
    return case


@contextlib.contextmanager
def _using(problem: str, schedule: Schedule) -> Iterator[None]:
    kernel.forget_instances()
    try:
        with tuning.trial(problem, schedule):
            yield
    finally:
        kernel.forget_instances()


def _fault(checker: accuracy.Checker) -> str:
    try:
        found = accuracy.worst(checker.check())
    except (BuildError, LaunchError) as error:
        return str(error).splitlines()[0]
    return "" if found.passed else str(found)


def _time(task: Task, timer: Timer) -> float:
    case = task.case
    inputs = case.workload.inputs(case.maker(timer.device))
    if task.backward:
        return timer.backward(lambda: case.forward(inputs), list(cases.trainable(inputs).values()))
    return timer.seconds(lambda: case.forward(inputs))
