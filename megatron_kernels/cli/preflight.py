"""`test` under a launcher: every rank checks its device and the collectives, and rank 0 reports.

Results travel through a key-value store, since the collectives are what is under test. The checks
run on a second thread, so that the first can give up on them.
"""

import contextlib
import dataclasses
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_kernels import distributed, messages
from megatron_kernels.cli import output
from megatron_kernels.distributed import devices
from megatron_kernels.distributed.launchers import Job, under_launcher
from megatron_kernels.errors import MegatronKernelsError, SettingError

__all__ = ["run_preflight", "under_launcher"]

CheckDevice = Callable[[torch.device], list[str]]

_POLL = 0.2  # seconds
_GRACE = 15.0  # seconds past the time limit, for the report to reach everyone
_PASSED, _FAILED, _UNFINISHED, _UNTESTED = "ok", "FAILED", "NO ANSWER", "not tested"


@dataclasses.dataclass
class _Row:
    rank: int
    host: str = "?"
    device: str = "?"
    kernels: str = _UNFINISHED
    collectives: str = _UNTESTED
    failures: list[str] = dataclasses.field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.kernels == self.collectives == _PASSED


def run_preflight(check_device: CheckDevice, *, timeout: float, as_json: bool) -> int:
    """Checks every rank's device and the collectives, and returns 0 if all passed.

    It ends within about `timeout` seconds, whatever the ranks do.
    """
    if not 0 < timeout < float("inf"):
        raise SettingError(f"the timeout is {timeout}; it must be a positive number of seconds")
    job = distributed.current_job()
    # A rank with no device must still join, to be named in the table.
    devices.export_job("cpu")
    deadline = time.monotonic() + timeout
    with _killed_after(timeout + 3 * _GRACE):
        store = _connect(job, timeout, host=job.rank == 0)
        checks = threading.Thread(
            target=_check_rank, args=(job, check_device, timeout), daemon=True
        )
        checks.start()
        if job.rank == 0:
            status = _report(store, job, deadline, as_json)
        else:
            status = _await_verdict(store, deadline + _GRACE)
        checks.join(_POLL * 5)
        if checks.is_alive() or (status and dist.is_initialized()):
            # A normal exit would wait for the stuck call, or for ranks that are gone.
            os._exit(status)
        if dist.is_initialized():
            dist.destroy_process_group()
    return status


@contextlib.contextmanager
def _killed_after(seconds: float) -> Iterator[None]:
    """Ends the process, with a traceback, if the block takes longer than this.

    It is the last resort, for a driver call that hangs while it holds Python's lock.
    """
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _connect(job: Job, timeout: float, host: bool = False) -> dist.Store:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # torchrun serves a store on that port itself, and keeps it when it restarts the ranks.
    host = host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    try:
        store = dist.TCPStore(
            address, port, None, host, timedelta(seconds=timeout), wait_for_workers=False
        )
    except RuntimeError as error:
        raise MegatronKernelsError(
            f"rank {job.rank} on {socket.gethostname()} could not "
            f"{'listen' if host else 'reach rank 0'} at {address}:{port} ({_describe(error)}). "
            "Check that rank 0 started, and MASTER_ADDR and MASTER_PORT"
        ) from error
    return dist.PrefixStore(f"preflight/{attempt}", store)


def _check_rank(job: Job, check_device: CheckDevice, timeout: float) -> None:
    store = _connect(job, timeout)  # its own connection: a wait on one blocks its other users
    row = _Row(job.rank, socket.gethostname())

    def publish() -> None:
        store.set(f"row/{job.rank}", json.dumps(dataclasses.asdict(row)))

    def outcome(check: Callable[[], list[str]]) -> str:
        publish()
        try:
            failures = check()
        except Exception as error:
            failures = [_describe(error)]
        row.failures += failures
        return _FAILED if failures else _PASSED

    def kernels() -> list[str]:
        device = devices.device_for(job, devices.accelerator_type())
        row.device = str(device)
        publish()
        devices.make_current(device)
        store.add("with device", 1)
        return check_device(device)

    row.kernels = outcome(kernels)
    publish()
    store.add("checked", 1)
    # Entering a collective that some rank will never reach would put the blame on all of them.
    everyone = _wait(lambda: store.add("checked", 0) == job.size, time.monotonic() + timeout)
    if everyone and store.add("with device", 0) == job.size:
        row.collectives = _UNFINISHED
        device = torch.device(row.device)
        row.collectives = outcome(lambda: _check_collectives(store, job, device, timeout))
        publish()
    if everyone:
        store.add("finished", 1)


def _check_collectives(
    store: dist.Store, job: Job, device: torch.device, timeout: float
) -> list[str]:
    dist.init_process_group(
        devices.choose_backend(None)[0],
        store=dist.PrefixStore("group", store),
        rank=job.rank,
        world_size=job.size,
        timeout=timedelta(seconds=timeout),
    )

    def share(rank: int, length: int = 1 << 18) -> torch.Tensor:
        """Returns a rank's test values: small whole numbers, whose sum is exact in any order."""
        return ((torch.arange(length, device=device) + rank) % 251).float()

    total = share(0)
    for rank in range(1, job.size):
        total += share(rank)
    summed, reduced, sent = share(job.rank), share(job.rank), share(job.rank)
    gathered = [torch.empty(256, device=device) for _ in range(job.size)]
    dist.all_reduce(summed)
    distributed.reduce(reduced, 0)
    dist.broadcast(sent, job.size - 1)
    dist.all_gather(gathered, share(job.rank, 256))
    results = {
        "all-reduce": (summed, total),
        "reduce": (reduced, total if job.rank == 0 else share(job.rank)),
        "broadcast": (sent, share(job.size - 1)),
        "all-gather": (torch.cat(gathered), torch.cat([share(r, 256) for r in range(job.size)])),
    }
    return [f"{name} gave wrong values" for name, pair in results.items() if not torch.equal(*pair)]


def _report(store: dist.Store, job: Job, deadline: float, as_json: bool) -> int:
    # When a rank dies, most launchers end the others: say what is known before going.
    ended = threading.Event()
    previous = signal.signal(signal.SIGTERM, lambda *_: ended.set())
    progress = output.Progress("ranks that have checked their device")
    shown = 0

    def finished() -> bool:
        nonlocal shown
        if (checked := store.add("checked", 0)) != shown:
            shown = checked
            progress(checked, job.size)
        return ended.is_set() or store.add("finished", 0) == job.size

    _wait(finished, deadline)
    rows = [_read_row(store, rank) for rank in range(job.size)]
    signal.signal(signal.SIGTERM, previous)
    passed = all(row.passed for row in rows)
    if as_json:
        output.print_json({"passed": passed, "ranks": [dataclasses.asdict(row) for row in rows]})
    else:
        print(_format(rows))
    sys.stdout.flush()  # an exit by os._exit would not
    store.set("verdict", "0" if passed else "1")
    # The store ends with this process, so let the ranks that still listen hear the verdict.
    listening = sum(row.host != "?" for row in rows[1:])
    if not ended.is_set():
        _wait(lambda: store.add("heard", 0) >= listening, time.monotonic() + _GRACE / 3)
    return 0 if passed else 1


def _read_row(store: dist.Store, rank: int) -> _Row:
    key = f"row/{rank}"
    if not store.check([key]):
        return _Row(rank, failures=["never joined: it did not start, or cannot reach rank 0"])
    row = _Row(**json.loads(store.get(key)))
    if _UNFINISHED in (row.kernels, row.collectives):
        row.failures.append("did not finish: it died, hung, or needs a longer --timeout")
    return row


def _format(rows: list[_Row]) -> str:
    table = output.table(
        ("rank", "host", "device", "kernels", "collectives"),
        [(row.rank, row.host, row.device, row.kernels, row.collectives) for row in rows],
    )
    failures = [
        f"rank {row.rank} ({row.host}, {row.device}): {failure}"
        for row in rows
        for failure in row.failures
    ]
    verdict = f"All {len(rows)} ranks passed." if all(r.passed for r in rows) else "FAILED."
    return "\n".join([table, "", *failures, verdict])


def _await_verdict(store: dist.Store, deadline: float) -> int:
    try:
        if _wait(lambda: store.check(["verdict"]), deadline):
            verdict = int(store.get("verdict"))
            with contextlib.suppress(RuntimeError):  # rank 0 may leave as soon as it is told
                store.add("heard", 1)
            return verdict
        cause = "it did not answer in time"
    except RuntimeError as error:
        cause = _describe(error)
    messages.say(f"lost rank 0 at {os.environ['MASTER_ADDR']}: {cause}. Check that host\n")
    return 1


def _wait(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL)
    return True


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
