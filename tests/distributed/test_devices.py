"""A rank's device and backend, on GPUs that are only counted. No process is started."""

import os
import sys
import types
from unittest import mock

import pytest
import torch.distributed as dist

from megatron_kernels import SettingError
from megatron_kernels.distributed import Job, devices

SRUN = "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=5"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=5 LOCAL_WORLD_SIZE=8"
MPIEXEC = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=5"


@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        f"{SRUN} SLURM_GPUS_PER_TASK=1 SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=0",
        f"{SRUN} {TORCHRUN} SLURM_GPUS_ON_NODE=8",
        f"{TORCHRUN} CUDA_VISIBLE_DEVICES=5",
        f"{TORCHRUN} CUDA_VISIBLE_DEVICES=GPU-8f6c7a1e-5b1d",
        f"{TORCHRUN} ROCR_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 HIP_VISIBLE_DEVICES=2",
        f"{MPIEXEC} ZE_AFFINITY_MASK=2.1",
        f"{MPIEXEC} ONEAPI_DEVICE_SELECTOR=level_zero:5",
    ],
)
def test_a_rank_that_sees_only_its_own_gpu_uses_it(launched, gpus, variables):
    launched(f"{variables} MASTER_ADDR=given")
    gpus(cuda=1)
    devices.export_job()
    assert (os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"]) == ("0", "given")


@pytest.mark.parametrize(
    "variables",
    [
        TORCHRUN,
        MPIEXEC,
        f"{SRUN} SLURM_GPUS_ON_NODE=1 CUDA_VISIBLE_DEVICES=0",
        f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0 {TORCHRUN}",
        f"{TORCHRUN} CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7",
        f"{TORCHRUN} NVIDIA_VISIBLE_DEVICES=all",
        f"{MPIEXEC} ONEAPI_DEVICE_SELECTOR=level_zero:gpu",
    ],
)
def test_ranks_do_not_share_the_only_gpu(launched, gpus, variables):
    launched(variables)
    gpus(cuda=1)
    with pytest.raises(SettingError, match=r"local rank 5 has no device.* at most 1 rank a node"):
        devices.export_job()


def test_more_ranks_than_gpus_is_refused(gpus):
    gpus(cuda=2)
    with pytest.raises(SettingError, match="at most 2 ranks"):
        devices.device_for(Job("Slurm", 2, 4, 2, None), "cuda")


# `run` exports the job; `init` and the preflight choose a backend before they form a group.
@pytest.mark.parametrize("step", [devices.export_job, lambda: devices.choose_backend(None)])
def test_mpi_is_started_for_oneccl(launched, gpus, monkeypatch, step):
    monkeypatch.setattr(dist, "is_xccl_available", lambda: True, raising=False)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    for variables, counts in (("", {"xpu": 2}), ("CCL_KVS_MODE=mpi", {"cuda": 2})):
        launched(variables)
        gpus(**counts)
        step()

    gpus(xpu=2)
    with pytest.raises(SettingError, match=r"Install mpi4py .* or unset CCL_KVS_MODE"):
        step()
    for started in (False, True):
        mpi = mock.Mock(Is_initialized=lambda started=started: started)
        monkeypatch.setitem(sys.modules, "mpi4py.MPI", mpi)
        step()
        assert mpi.Init_thread.called != started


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
