"""Tells a Slurm rank from a batch script or an interactive shell, which get the same variables."""

import re

from megatron_kernels import settings
from megatron_kernels.distributed import processes

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # batch scripts and salloc's shells are numbered from here


def in_step() -> bool:
    step = settings.text("SLURM_STEP_ID")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


def in_shell() -> bool:
    """Returns whether this process was started from a Slurm batch script or interactive shell.

    Such a shell is told that it is rank 0 of many, though no other rank will come.
    """
    in_job = bool(settings.text("SLURM_JOB_ID"))
    return at_prompt() or (in_job and not in_step() and settings.text("SLURM_PROCID") == "0")


def at_prompt() -> bool:
    """Whether this process was started from the shell of `srun --pty bash`."""
    if not settings.text("SLURM_PTY_PORT") or settings.text("SLURM_PROCID") != "0":
        return False
    # A step that is started from that shell inherits the port, and its rank 0 is a real one.
    task = settings.text("SLURM_TASK_PID")
    return not (task.isdecimal() and processes.is_command_of(int(task)))


def first_host(nodes: str) -> str:
    """Returns the first host of a Slurm node list: nid[007-009,012],gpu3 gives nid007."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
