"""Reading a job from each launcher's variables, and handing it on."""

import os
import subprocess

import pytest

from megatron_kernels import SettingError
from megatron_kernels.distributed import Job, current_job, devices, launchers

SRUN = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1"
PTY = (  # what `srun -n8 --pty bash` gives its shell
    "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 "
    "SLURM_LOCALID=0 SLURM_PTY_PORT=40405"
)
ALONE = Job(None, 0, 1, 0, 1)


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "torchrun"),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", "MPICH"),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1", "Open MPI"),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 WORLD_SIZE=8", "PALS"),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PMI_RANK=5 PMI_SIZE=8", "PALS"),
        ("MV2_COMM_WORLD_RANK=5 MV2_COMM_WORLD_SIZE=8 MV2_COMM_WORLD_LOCAL_RANK=1", "MVAPICH"),
        ("JSM_NAMESPACE_RANK=5 JSM_NAMESPACE_SIZE=8 JSM_NAMESPACE_LOCAL_RANK=1", "jsrun"),
        (f"{PTY} FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_TASK_LOCAL_ID=1", "Flux"),
        ("ALPS_APP_PE=5 WORLD_SIZE=8 LOCAL_RANK=1", "aprun"),
        ("PMI_ID=5 MPI_LOCALRANKID=1 WORLD_SIZE=8", "MPI"),
        ("PMIX_RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "MPI"),
        (SRUN, "Slurm"),
        (f"{SRUN} PMIX_RANK=5", "Slurm"),
        (f"{SRUN} SLURM_PTY_PORT=40405", "Slurm"),
        (f"{SRUN} SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=8", "Slurm"),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8", "MPICH"),
        (f"{SRUN} SLURM_PROCID=1 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "torchrun"),
    ],
)
def test_each_launcher_is_read(launched, variables, launcher):
    launched(variables)
    job = current_job()
    assert (job.rank, job.size, job.local_rank) == (5, 8, 1)
    assert launcher in job.launcher


@pytest.mark.parametrize("step", ["", "SLURM_STEP_ID=4294967290"])
def test_a_batch_script_or_interactive_shell_is_not_a_launcher(launched, step):
    launched(f"SLURM_JOB_ID=77 SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 {step}")
    assert not launchers.under_launcher()
    assert current_job() == ALONE


@pytest.fixture
def task():
    """Starts a process that stands for Slurm's task, with or without a terminal of its own."""
    ours, terminal = os.openpty()
    started = []

    def start(on_terminal):
        command = ["setsid", *["--ctty"] * on_terminal, "sh", "-c", "echo; exec sleep 60"]
        started.append(subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE))
        started[-1].stdout.readline()
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.communicate()
    os.close(ours)
    os.close(terminal)


@pytest.mark.parametrize(
    "plugin",
    [
        "",
        "PMIX_RANK=0",
        "PMI_RANK=0 PMI_SIZE=8",
        "PMI_RANK=0 PMI_SIZE=8 PALS_RANKID=0 PALS_LOCAL_RANKID=0",
    ],
)
def test_the_shell_of_srun_pty_is_not_a_launcher(task, launched, plugin):
    for shell in ("", f"SLURM_TASK_PID={task(on_terminal=True)}"):
        launched(f"{PTY} {shell} {plugin}")
        assert not launchers.under_launcher()
        assert current_job() == ALONE


def test_rank_0_of_a_step_from_that_shell_is_a_rank(task, launched):
    launched(f"{PTY} SLURM_STEP_ID=1 SLURM_TASK_PID={task(on_terminal=False)}")
    assert current_job() == Job("Slurm", 0, 8, 0, None)


def test_a_program_that_srun_pty_runs_itself_is_a_rank(launched):
    launched(f"{PTY} SLURM_TASK_PID={os.getpid()}")
    assert current_job() == Job("Slurm", 0, 8, 0, None)


@pytest.mark.parametrize(
    "variables",
    ["RANK=0 WORLD_SIZE=2 LOCAL_RANK=0", "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 PALS_RANKID=0"],
)
def test_a_launcher_that_is_typed_in_that_shell_is_heard(launched, variables):
    launched(f"{PTY} {variables}")
    assert current_job().size == 2


@pytest.mark.parametrize(
    "variables", ["WORLD_SIZE=1 LOCAL_RANK=0", "SLURM_NTASKS=8", "WORLD_SIZE="]
)
def test_a_size_that_promises_no_other_rank_is_harmless(launched, variables):
    launched(variables)
    assert current_job() == ALONE


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("PALS_RANKID=0 PALS_LOCAL_RANKID=0", "PALS.*no size; set WORLD_SIZE"),
        (f"{SRUN} PALS_RANKID=2 PALS_LOCAL_RANKID=0", "no size"),
        ("PMI_RANK=1 PMI_SIZE=2", "no local rank; set LOCAL_RANK"),
        ("MV2_COMM_WORLD_RANK=5", "MVAPICH.*no size"),
        ("PMI_ID=5", "PMI_ID=5.*no size"),
        ("PMIX_RANK=5", "PMIX_RANK=5.*no size"),
        ("PMIX_RANK=0", "PMIX_RANK=0.*no size"),
        ("WORLD_SIZE=8", "WORLD_SIZE=8 .*no launcher.* unset WORLD_SIZE"),
        (f"{PTY} WORLD_SIZE=8", "WORLD_SIZE=8 .*no launcher"),
        ("PMI_SIZE=8", "PMI_SIZE=8 .*no launcher"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 .*no launcher"),
        ("RANK=2 WORLD_SIZE=2 LOCAL_RANK=0", "in a job of 2"),
        ("RANK=one WORLD_SIZE=2", "RANK is 'one'"),
        ("PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", "set MASTER_ADDR"),
    ],
)
def test_nothing_is_guessed(launched, gpus, variables, message):
    launched(variables)
    with pytest.raises(SettingError, match=message):
        devices.export_job()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("nid[007-009,012],gpu3", "nid007"), ("a,b[1-2]", "a"), ("r[1,3]n[02-04]", "r1n02")],
)
def test_export_under_slurm(launched, gpus, nodes, first):
    launched(f"{SRUN} SLURM_STEP_NODELIST={nodes}")
    before = dict(os.environ)
    devices.export_job()
    added = {name: value for name, value in os.environ.items() if name not in before}
    del added["_MEGATRON_KERNELS_JOB"]
    assert added == {  # and so none of oneCCL's
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "MASTER_ADDR": first,
        "MASTER_PORT": "20077",
    }


@pytest.mark.parametrize(
    "variables",
    [
        "",
        SRUN,
        "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 CUDA_VISIBLE_DEVICES=1",
        "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 CUDA_VISIBLE_DEVICES=1",
    ],
)
def test_the_export_does_not_hide_the_launcher(launched, gpus, variables):
    launched(f"{variables} MASTER_ADDR=127.0.0.1")
    gpus(cuda=1)
    job = current_job()
    assert devices.export_job() == devices.export_job() == current_job() == job
    assert launchers.under_launcher() == bool(variables)
    assert os.environ["LOCAL_RANK"] == "0"


def test_a_launcher_that_comes_after_the_export_is_heard(launched, gpus):
    launched("")
    devices.export_job()
    os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="2")
    assert current_job() == Job("torchrun or deepspeed", 0, 2, 0, 2)
