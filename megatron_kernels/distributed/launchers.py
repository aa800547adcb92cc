"""This process's place in a job, read from whichever launcher started it."""

import json
import os
import socket
from dataclasses import asdict, dataclass
from typing import NamedTuple

from megatron_kernels import settings
from megatron_kernels.distributed import slurm
from megatron_kernels.errors import SettingError

_LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500  # torchrun's and DeepSpeed's
_EXPORTED = "_MEGATRON_KERNELS_JOB"  # the launcher's word, which our own RANK would hide


class _Launcher(NamedTuple):
    name: str | None  # None for a variable that several launchers set
    rank: str
    size: tuple[str, ...] = ()
    local_rank: tuple[str, ...] = ()
    local_size: tuple[str, ...] = ()


_TORCHRUN = _Launcher(
    "torchrun or deepspeed",
    "RANK",
    ("WORLD_SIZE",),
    ("LOCAL_RANK",),
    ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
)
_SLURM = _Launcher(
    "Slurm", "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"), ("SLURM_LOCALID",)
)

# Innermost first: srun may start mpiexec or torchrun, and their ranks inherit its variables.
_LAUNCHERS = (
    _TORCHRUN,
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
        "MVAPICH",
        "MV2_COMM_WORLD_RANK",
        ("MV2_COMM_WORLD_SIZE",),
        ("MV2_COMM_WORLD_LOCAL_RANK",),
        ("MV2_COMM_WORLD_LOCAL_SIZE",),
    ),
    _Launcher(
        "jsrun", "JSM_NAMESPACE_RANK", ("JSM_NAMESPACE_SIZE",), ("JSM_NAMESPACE_LOCAL_RANK",)
    ),
    _Launcher("Flux", "FLUX_TASK_RANK", ("FLUX_JOB_SIZE",), ("FLUX_TASK_LOCAL_ID",)),
    _Launcher("aprun", "ALPS_APP_PE"),
    _Launcher(None, "PMI_ID", ("PMI_SIZE",), ("MPI_LOCALRANKID",), ("MPI_LOCALNRANKS",)),
    _Launcher(None, "PMIX_RANK"),
    _SLURM,
)


@dataclass(frozen=True)
class Job:
    launcher: str | None
    rank: int
    size: int
    local_rank: int
    local_size: int | None  # not every launcher tells


def under_launcher() -> bool:
    exported = _exported()
    return exported.launcher is not None if exported else bool(_present())


def current_job() -> Job:
    """Returns the job as the launcher describes it or, with no launcher, a job of one rank.

    A missing size or local rank raises SettingError, and is never guessed.
    """
    if exported := _exported():
        return exported
    present = _present()
    if not present:
        _refuse_a_job_with_no_rank()
        return Job(None, rank=0, size=1, local_rank=0, local_size=1)
    rank_variable = present[0].rank
    rank = _number(rank_variable)
    assert rank is not None
    # One launcher may speak two dialects, as srun does with PMI. The user's word comes last.
    agreeing = [each for each in present if _number(each.rank) == rank]
    sources = [*agreeing, _TORCHRUN]
    name = next((each.name for each in agreeing if each.name), "an MPI launcher")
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
    if local_size is None and slurm.in_step() and _number("SLURM_STEP_NUM_NODES") == 1:
        local_size = size
    return Job(name, rank, size, local_rank, local_size)


def own_mark(job: Job) -> str | None:
    """Returns a variable that this rank's launcher sets and a user's wrapper would not, or None."""
    if settings.text("TORCHELASTIC_RUN_ID"):
        return "TORCHELASTIC_RUN_ID"
    ranks = (each.rank for each in _present() if each is not _TORCHRUN)
    return next((variable for variable in ranks if _number(variable) == job.rank), None)


def export(job: Job, device_index: int | None = None) -> None:
    """Describes the job in the variables that torch, DeepSpeed and Megatron read.

    oneCCL's own (CCL_LOCAL_RANK and the like) are left alone: wrong values there crash a run.
    """
    values = {
        "MASTER_ADDR": settings.text("MASTER_ADDR") or _master_address(job),
        "MASTER_PORT": _number("MASTER_PORT") or _master_port(job),
        "RANK": job.rank,
        "WORLD_SIZE": job.size,
        # DeepSpeed takes LOCAL_RANK for the index of the device.
        "LOCAL_RANK": job.local_rank if device_index is None else device_index,
        _EXPORTED: json.dumps(asdict(job)),
    }
    if job.local_size is not None:
        values["LOCAL_SIZE"] = job.local_size
    os.environ.update({name: str(value) for name, value in values.items()})


def _exported() -> Job | None:
    """The job that this process or its parent exported, unless a launcher has come since."""
    if not (text := settings.text(_EXPORTED)):
        return None
    job = Job(**json.loads(text))
    return job if (_number("RANK"), _number("WORLD_SIZE")) == (job.rank, job.size) else None


def _present() -> list[_Launcher]:
    return [each for each in _LAUNCHERS if settings.text(each.rank) and not _is_from_shell(each)]


def _is_from_shell(launcher: _Launcher) -> bool:
    """Returns whether a launcher's variables were only inherited from a Slurm shell."""
    if launcher is _SLURM:
        return slurm.in_shell()
    # srun's MPI plugins set these. An mpiexec that is typed at the prompt sets a local rank too.
    return (
        launcher.rank in ("PALS_RANKID", "PMI_RANK", "PMIX_RANK")
        and settings.text(launcher.rank) == "0"
        and not (launcher.rank == "PMI_RANK" and settings.text("MPI_LOCALRANKID"))
        and slurm.at_prompt()
    )


def _refuse_a_job_with_no_rank() -> None:
    """Raises SettingError if the environment shows several processes but gives no rank.

    Each process of a launcher that we do not know would otherwise train alone.
    """
    launchers = [each for each in _LAUNCHERS if each is not _SLURM]  # it tells shells a size too
    alone = {variable: 1 for each in launchers for variable in each.size + each.local_size}
    alone |= {variable: 0 for each in launchers for variable in each.local_rank}
    if slurm.at_prompt():
        del alone["PMI_SIZE"]  # srun's own
    for variable, most in alone.items():
        value = _number(variable)
        if value is not None and value > most:
            raise SettingError(
                f"{variable}={value} says that this process is one of several, but no launcher "
                "that we know gave it a rank. Set RANK, WORLD_SIZE and LOCAL_RANK for each "
                f"process, or to run alone, unset {variable}"
            )


def _number(*variables: str) -> int | None:
    """Returns the value of the first of these variables that is set, as an int, or None."""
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
        return slurm.first_host(nodes)
    raise SettingError(
        f"{job.launcher} does not say where rank 0 runs; set MASTER_ADDR to that host's name"
    )


def _master_port(job: Job) -> int:
    if job.size == 1:
        with socket.socket() as probe:
            probe.bind((_LOOPBACK, 0))
            return int(probe.getsockname()[1])
    # Jobs that share a node must not meet on one port.
    slurm_job = _number("SLURM_JOB_ID")
    return _DEFAULT_PORT if slurm_job is None else 20000 + slurm_job % 9000
