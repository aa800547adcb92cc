"""Reading a job from each launcher's variables, and choosing a backend. No process is started."""

import os
import sys
import types

import pytest
import torch
import torch.distributed as dist
from distributed import launching

from megatron_kernels import SettingError
from megatron_kernels.distributed import Job, current_job, devices, launchers

SRUN = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1"


@pytest.fixture
def launched(monkeypatch):
    """Replaces the environment with one that has just these launcher variables."""

    def set_variables(assignments):
        clean = launching.environment()
        del clean["MASTER_PORT"]
        monkeypatch.setattr(os, "environ", clean | dict(a.split("=") for a in assignments.split()))

    return set_variables


@pytest.fixture
def gpus(monkeypatch):
    def set_counts(cuda=0, xpu=0):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
        monkeypatch.setattr(torch.xpu, "device_count", lambda: xpu)

    set_counts()
    return set_counts


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", "torchrun"),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", "MPICH"),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1", "Open MPI"),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 WORLD_SIZE=8", "PALS"),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1 PMI_RANK=5 PMI_SIZE=8", "PALS"),
        (SRUN, "Slurm"),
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
    assert current_job() == Job(None, 0, 1, 0, 1)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("PALS_RANKID=0 PALS_LOCAL_RANKID=0", "PALS.*no size; set WORLD_SIZE"),
        (f"{SRUN} PALS_RANKID=2 PALS_LOCAL_RANKID=0", "no size"),
        ("PMI_RANK=1 PMI_SIZE=2", "no local rank; set LOCAL_RANK"),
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
    assert added == {  # and so none of oneCCL's
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "MASTER_ADDR": first,
        "MASTER_PORT": "20077",
    }


def test_a_rank_that_sees_only_its_own_gpu_uses_it(launched, gpus):
    launched(f"{SRUN} MASTER_ADDR=given")
    gpus(cuda=1)
    devices.export_job()
    assert (os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"]) == ("0", "given")


def test_more_ranks_than_gpus_is_refused(gpus):
    gpus(cuda=2)
    with pytest.raises(SettingError, match="at most 2 ranks"):
        devices.device_for(Job("Slurm", 2, 4, 2, None), "cuda")


@pytest.mark.parametrize(
    ("counts", "xccl", "bindings", "asked", "chosen"),
    [
        ({}, False, False, None, ("gloo", "cpu")),
        ({"cuda": 2}, False, False, None, ("nccl", "cuda")),
        ({"cuda": 2}, False, False, " Gloo", ("gloo", "cpu")),
        ({"xpu": 2}, True, True, None, ("xccl", "xpu")),
        ({"xpu": 2}, False, True, None, ("ccl", "xpu")),
        ({"xpu": 2}, True, True, "ccl", ("ccl", "xpu")),
        ({"xpu": 2}, True, False, "ccl", ("xccl", "xpu")),
        ({"xpu": 2}, False, False, None, "no xccl backend"),
        ({}, False, False, "nccl", "needs a cuda device"),
        ({}, False, False, "mpi", "nccl, xccl, ccl, gloo"),
    ],
)
def test_backend_and_device_imply_each_other(
    monkeypatch, gpus, counts, xccl, bindings, asked, chosen
):
    gpus(**counts)
    monkeypatch.setattr(dist, "is_xccl_available", lambda: xccl, raising=False)
    module = types.ModuleType("oneccl_bindings_for_pytorch")
    module.__spec__ = types.SimpleNamespace()
    monkeypatch.setitem(sys.modules, module.__name__, module if bindings else None)
    if isinstance(chosen, str):
        with pytest.raises(SettingError, match=chosen):
            devices.choose_backend(asked)
    else:
        assert devices.choose_backend(asked) == chosen
