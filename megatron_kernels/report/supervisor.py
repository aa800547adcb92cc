"""Runs workers until a report is whole or its time is up, whatever becomes of each of them."""

import contextlib
import multiprocessing
import signal
import tempfile
import time
from collections.abc import Generator, Iterator
from typing import IO, Any

from megatron_kernels.errors import BuildError, MegatronKernelsError
from megatron_kernels.report import plan, results, worker
from megatron_kernels.report.privacy import scrub
from megatron_kernels.report.results import Report, Result

STEP_LIMIT = 120.0  # seconds; the slowest step is torch.compile's first, and takes well under this
_HOPELESS = 3  # steps that cannot be built, with none that could
_POLL = 0.2  # seconds
_LAST_WORDS = 8  # lines
_DETAIL_LENGTH = 1500


def run(report: Report, job: worker.Job, deadline: float) -> Generator[str | None, None, None]:
    """Adds to `report`. Yields None when it has a plan, and a step's name for each result."""
    began, is_first = time.monotonic(), True
    while time.monotonic() < deadline:
        with _started(job) as process:
            message = process.receive(deadline)
            if isinstance(message, MegatronKernelsError):
                raise message
            if message is None:
                process.check_out_of_time(deadline)
                return
            if is_first:
                # Before its clock began, this process took as long as that one to import torch.
                deadline, is_first = deadline - (time.monotonic() - began), False
            report.set_environment(message.environment)
            report.machine, report.planned = message.machine, message.sections
            report.left_out = message.left_out
            yield None
            process.send(report.skipped)
            yield from _follow(process, report, deadline)
            if not report.skipped or process.was_stopped():
                return


def _follow(process: "_Worker", report: Report, deadline: float) -> Iterator[str]:
    """Adds a worker's results to the report, and yields their names, until it can do no more."""
    went_well = True
    while report.skipped:
        name = process.receive(deadline)
        if name is None:
            if went_well:  # otherwise it has left because the device is unusable
                process.check_out_of_time(deadline)
            return
        process.forget_output()
        result = process.receive(min(deadline, time.monotonic() + STEP_LIMIT))
        if lost := result is None:
            if time.monotonic() >= deadline or process.was_stopped():
                return  # the step is not to blame, and a later run repeats it
            kind = plan.kind_of(name)
            result = Result(report.planned[name], kind, results.CRASHED, process.fate())
        unscrubbed, result.detail = result.detail, scrub(result.detail)[:_DETAIL_LENGTH]
        report.results[name] = result
        statuses = [known.status for known in report.results.values()]
        if statuses == [results.NOT_BUILT] * _HOPELESS:
            raise BuildError(unscrubbed)
        yield name
        if lost:
            return
        went_well = result.status == results.OK


class _Worker:
    def __init__(self, job: worker.Job, log: IO[bytes]) -> None:
        context = multiprocessing.get_context("spawn")  # a GPU's runtime does not survive a fork
        self._connection, theirs = context.Pipe()
        self._log = log
        self._process = context.Process(target=worker.main, args=(job, theirs, log.name))
        self._process.start()
        theirs.close()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out that it has died
            self._connection.send(message)

    def receive(self, until: float) -> Any:
        """Returns the worker's next message, or None if it ends or is silent until `until`."""
        while time.monotonic() < until:
            ended = not self._process.is_alive()  # a child of its own may keep the pipe open
            try:
                if self._connection.poll(_POLL):
                    return self._connection.recv()
            except (EOFError, OSError):
                ended = True
            if ended:
                self._process.join(worker.GRACE)
                break
        return None

    def was_stopped(self) -> bool:
        """Returns whether the worker was told to stop, as by a scheduler or Ctrl-C."""
        return self._process.exitcode in (worker.STOPPED, -signal.SIGTERM, -signal.SIGINT)

    def check_out_of_time(self, deadline: float) -> None:
        """Raises if the worker fell silent outside a step, unless time is up or it was stopped."""
        if time.monotonic() < deadline and not self.was_stopped():
            raise MegatronKernelsError(f"the process that runs the kernels {self.fate()}")

    def forget_output(self) -> None:
        self._log.read()

    def fate(self) -> str:
        status = self._process.exitcode
        if status is None:
            ending = f"was stopped after {STEP_LIMIT:.0f} s with no answer"
        elif status < 0:
            ending = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        else:
            ending = f"exited with status {status}"
        lines = self._log.read().decode(errors="replace").splitlines()
        said = [line for line in lines if line.strip()]
        return "\n".join([ending, *said[-_LAST_WORDS:]])

    def stop(self) -> None:
        for end, patience in ((self._process.terminate, worker.GRACE), (self._process.kill, 1.0)):
            end()
            self._process.join(patience)
        self._connection.close()


@contextlib.contextmanager
def _started(job: worker.Job) -> Iterator[_Worker]:
    with tempfile.NamedTemporaryFile("rb", prefix="megatron_kernels-", suffix=".log") as log:
        process = _Worker(job, log)
        try:
            yield process
        finally:
            process.stop()
