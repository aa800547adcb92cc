"""The process that runs a report's steps. It may die at any moment, and keeps nothing.

It sends a `Plan`, and receives the names of the steps to run. Then for each it sends the name, and
after it the `Result`. An error that stops it from planning is sent in the plan's place.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from megatron_kernels import backends, settings
from megatron_kernels.backends import Backend
from megatron_kernels.bench import measure, timing
from megatron_kernels.checks import accuracy, cases, hardware, streams
from megatron_kernels.checks.workloads import WORKLOADS
from megatron_kernels.errors import BuildError, MegatronKernelsError
from megatron_kernels.report import environment, plan, results
from megatron_kernels.report.plan import Step
from megatron_kernels.report.results import Result

STOPPED = 128 + signal.SIGTERM  # the exit status of a worker that was told to stop
GRACE = 3.0  # seconds that a worker has to stop
_STEPS_A_CORE = 2  # steps compiled together: enough to keep a core busy, with no long silence


class Job(NamedTuple):
    backend: str | None  # None for the GPU's, or else the emulator
    workloads: Sequence[str]


class Plan(NamedTuple):
    environment: dict[str, Any]
    machine: dict[str, Any]
    sections: dict[str, str]  # of each step, by name
    left_out: list[str]


def main(job: Job, supervisor: Connection, log: str) -> None:
    _attach_to_supervisor(log)
    with supervisor:  # its closing tells the supervisor, even if the exit then hangs in a driver
        _serve(job, supervisor)


def _serve(job: Job, supervisor: Connection) -> None:
    try:
        backend = backends.get_backend(job.backend) if job.backend else hardware.runnable_backend()
        device = hardware.device_for(backend)
        about = environment.of_results(backend, device), environment.of_machine(device)
        workloads = [WORKLOADS[name] for name in job.workloads]
        steps = {step.name: step for step in plan.steps(workloads, device)}
    except MegatronKernelsError as error:
        supervisor.send(error)
        return
    sections = {name: step.section for name, step in steps.items()}
    supervisor.send(Plan(*about, sections, plan.left_out(device)))
    due = [steps[name] for name in supervisor.recv()]

    runner, together = Runner(backend, device), _STEPS_A_CORE * settings.max_jobs()
    with backends.use_backend(backend.name):
        for index, step in enumerate(due):
            if index % together == 0:  # between steps, so that no timing shares its cores
                runner.compile(due[index : index + together])
            supervisor.send(step.name)
            result = runner.run(step)
            supervisor.send(result)
            if result.status != results.OK and not runner.device_works():
                return  # after an illegal access, only a new process can use the GPU


def _attach_to_supervisor(log: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # a driver's last words go there too
        os.dup2(descriptor, stream)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED))  # which also stops the compilers

    def leave_with_supervisor() -> None:
        if supervisor := multiprocessing.parent_process():
            supervisor.join()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(GRACE)
            os._exit(STOPPED)

    threading.Thread(target=leave_with_supervisor, daemon=True).start()


class Runner:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend, self._device = backend, device

    def compile(self, steps: Sequence[Step]) -> None:
        # Whatever goes wrong here does so again in its own step, which then gets the blame.
        with contextlib.suppress(Exception):
            target = self._backend.target(self._device)
            cases.record([step.case for step in steps], self._backend, target).build()

    def run(self, step: Step) -> Result:
        try:
            result = self._run(step)
            self._wait_for_device()  # or a late error would be the next step's
        except BuildError as error:
            return Result(step.section, step.kind, results.NOT_BUILT, str(error))
        except torch.cuda.OutOfMemoryError:
            return Result(step.section, step.kind, results.NO_MEMORY)
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            return Result(step.section, step.kind, results.FAILED, detail)
        return result

    def device_works(self) -> bool:
        try:
            # Random numbers, since a capture that failed leaves torch's generator unusable.
            return float(torch.rand(1, device=self._device)) < 1
        except Exception:
            return False

    def _run(self, step: Step) -> Result:
        case, device = step.case, self._device
        result = Result(step.section, step.kind, results.OK)
        if step.kind == plan.ACCURACY:
            case = cases.filling(case, self._backend, device)
            finding = accuracy.worst(accuracy.check(case, device))
            result.status = results.OK if finding.passed else results.FAILED
            result.detail = str(finding) + f", at {case.shape_name}" * (case != step.case)
        elif step.kind in (plan.SIDE_STREAM, plan.GRAPH_REPLAY):
            check = streams.side_stream if step.kind == plan.SIDE_STREAM else streams.graph_replay
            result.detail = check(case, device)
            result.status = results.FAILED if result.detail else results.OK
        elif step.kind == plan.HOST_TIME:
            result.host_microseconds = timing.host_microseconds(device, case.dtypes.x)
        elif step.kind == measure.OURS:
            result.measurements = measure.measure_ours(case, self._timer)
        else:
            result.measurements = measure.measure_peer(case, self._timer, step.kind)
        return result

    @functools.cached_property
    def _timer(self) -> timing.Timer:
        return timing.Timer(self._device, plan.tensor_mib(self._device))

    def _wait_for_device(self) -> None:
        getattr(torch, self._device.type).synchronize(self._device)
