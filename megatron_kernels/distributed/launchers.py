"""This process's place in a job, read from whichever launcher started it."""

import os
import re
import socket
from dataclasses import dataclass
from typing import NamedTuple

from megatron_kernels import settings
from megatron_kernels.errors import SettingError

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500  # torchrun's and DeepSpeed's
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive shells from here


class _Launcher(NamedTuple):
    name: str
    rank: str
    size: tuple[str, ...]
    local_rank: tuple[str, ...]
    local_size: tuple[str, ...]


# Innermost first: srun may start mpiexec or torchrun, and their ranks inherit its variables.
_LAUNCHERS = (
    _Launcher(
        "torchrun or deepspeed",
        "RANK",
        ("WORLD_SIZE",),
        ("LOCAL_RANK",),
        ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
    ),
    _Launcher(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        ("OMPI_COMM_WORLD_SIZE",),
        ("OMPI_COMM_WORLD_LOCAL_RANK",),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    ),
    _Launcher("PALS", "PALS_RANKID", (), ("PALS_LOCAL_RANKID",), ("PALS_LOCAL_SIZE",)),
    _Launcher(
        "MPICH or Intel MPI",
        "PMI_RANK",
        ("PMI_SIZE",),
        ("MPI_LOCALRANKID",),
        ("MPI_LOCALNRANKS",),
    ),
    _Launcher(
        "Slurm", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",), ()
    ),
)


@dataclass(frozen=True)
class Job:
    launcher: str | None
    rank: int
    size: int
    local_rank: int
    local_size: int | None  # not every launcher tells


def under_launcher() -> bool:
    return bool(_present())


def current_job() -> Job:
    """What the launcher says; without one, a job of one rank. Nothing missing is guessed."""
    present = _present()
    if not present:
        return Job(None, rank=0, size=1, local_rank=0, local_size=1)
    name, rank_variable = present[0].name, present[0].rank
    rank = _number(rank_variable)
    assert rank is not None
    # One launcher may speak two dialects, as srun does with PMI. The user's word comes last.
    sources = [*(each for each in present if _number(each.rank) == rank), _LAUNCHERS[0]]
    size = _number(*(variable for each in sources for variable in each.size))
    local_rank = _number(*(variable for each in sources for variable in each.local_rank))
    local_size = _number(*(variable for each in sources for variable in each.local_size))
    gave = f"{name} gave this process a rank ({rank_variable}={rank})"
    if size is None:
        raise SettingError(f"{gave} but no size; set WORLD_SIZE to the number of ranks")
    if rank >= size:
        raise SettingError(f"{gave} in a job of {size}; set WORLD_SIZE to the number of ranks")
    if size == 1:
        return Job(name, rank, size, local_rank or 0, local_size=1)
    if local_rank is None:
        raise SettingError(f"{gave} but no local rank; set LOCAL_RANK to its number on its node")
    if local_size is None and _in_slurm_step() and _number("SLURM_STEP_NUM_NODES") == 1:
        local_size = size
    return Job(name, rank, size, local_rank, local_size)


def export(job: Job) -> None:
    """Describes the job in the variables that torch, DeepSpeed and Megatron read.

    oneCCL's own (CCL_LOCAL_RANK and the like) are left alone: wrong values there crash a run.
    """
    values = {
        "MASTER_ADDR": settings.text("MASTER_ADDR") or _master_address(job),
        "MASTER_PORT": _number("MASTER_PORT") or _master_port(job),
        "RANK": job.rank,
        "WORLD_SIZE": job.size,
        "LOCAL_RANK": job.local_rank,
    }
    if job.local_size is not None:
        values["LOCAL_SIZE"] = job.local_size
    os.environ.update({name: str(value) for name, value in values.items()})


def _present() -> list[_Launcher]:
    return [
        launcher
        for launcher in _LAUNCHERS
        if settings.text(launcher.rank) and not (launcher.name == "Slurm" and _in_slurm_shell())
    ]


def _in_slurm_step() -> bool:
    step = settings.text("SLURM_STEP_ID")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def _in_slurm_shell() -> bool:
    """A batch script is told that it is rank 0 of many, though no other rank will come."""
    in_job = bool(settings.text("SLURM_JOB_ID"))
    return in_job and not _in_slurm_step() and settings.text("SLURM_PROCID") == "0"


def _number(*variables: str) -> int | None:
    """The value of the first variable that is set."""
    for variable in variables:
        if value := settings.text(variable):
            if not value.isdecimal():
                raise SettingError(f"{variable} is {value!r}; it must be a whole number")
            return int(value)
    return None


def _master_address(job: Job) -> str:
    if job.local_size == job.size:
        return _LOOPBACK
    nodes = settings.text("SLURM_STEP_NODELIST")
    if nodes and _number("SLURM_PROCID") == job.rank:
        return _first_host(nodes)
    raise SettingError(
        f"{job.launcher} does not say where rank 0 runs; set MASTER_ADDR to that host's name"
    )


def _first_host(nodes: str) -> str:
    """nid[007-009,012],gpu3 gives nid007."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _master_port(job: Job) -> int:
    if job.size == 1:
        with socket.socket() as probe:
            probe.bind((_LOOPBACK, 0))
            return int(probe.getsockname()[1])
    # Jobs that share a node must not meet on one port.
    slurm_job = _number("SLURM_JOB_ID")
    return _DEFAULT_PORT if slurm_job is None else 20000 + slurm_job % 9000
