"""Which device a rank takes, and which communication backend serves it."""

import importlib
import importlib.util
import os
import re

import torch
import torch.distributed as dist

from megatron_kernels import settings
from megatron_kernels.distributed import launchers, processes
from megatron_kernels.errors import SettingError

_DEVICE_TYPES = {"nccl": "cuda", "xccl": "xpu", "ccl": "xpu", "gloo": "cpu"}
_CCL_BINDINGS = "oneccl_bindings_for_pytorch"
_VISIBILITY = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    *("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    *("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
)


def accelerator_type() -> str:
    """Returns `cuda` (ROCm too), `xpu` or `cpu`, without creating a context on any GPU."""
    return next((kind for kind in ("cuda", "xpu") if _device_count(kind)), "cpu")


def memory_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(getattr(torch, device.type).get_device_properties(device).total_memory)


def choose_backend(name: str | None) -> tuple[str, str]:
    """Returns torch's name for a distributed backend, and the type of device that it serves."""
    if name is None:
        name = next(each for each, kind in _DEVICE_TYPES.items() if kind == accelerator_type())
    name = settings.choose("the distributed backend", name, tuple(_DEVICE_TYPES))
    kind = _DEVICE_TYPES[name]
    if kind != "cpu" and not _device_count(kind):
        raise SettingError(
            f"the {name} backend needs a {kind} device, and torch {torch.__version__} sees none. "
            "Check the job's GPU request and the torch build, or use gloo"
        )
    if kind == "xpu":
        _start_mpi_for_oneccl()
        name = _oneccl_backend(name)
    return name, kind


def device_for(job: launchers.Job, kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    count = _device_count(kind)
    if count == 1 and (job.local_rank == 0 or _sees_only_its_own_device(job)):
        return torch.device(kind, 0)
    if job.local_rank >= count:
        raise SettingError(
            f"local rank {job.local_rank} has no device: its node shows {count}. "
            f"Start at most {count} rank{'s' * (count != 1)} a node, or check the job's GPU "
            "request and the variables that hide GPUs, such as CUDA_VISIBLE_DEVICES"
        )
    return torch.device(kind, job.local_rank)


def export_job(kind: str | None = None) -> launchers.Job:
    """Hands this process's place to torch, DeepSpeed and Megatron through the environment."""
    job = launchers.current_job()
    kind = kind or accelerator_type()
    launchers.export(job, device_for(job, kind).index)
    if kind == "xpu":
        _start_mpi_for_oneccl()
    return job


def make_current(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).set_device(device)


def _device_count(kind: str) -> int:
    return int(getattr(torch, kind).device_count())


def _sees_only_its_own_device(job: launchers.Job) -> bool:
    """Returns whether the one device that this rank sees was picked for it, and is not shared."""
    if settings.text("SLURM_PROCID") == str(job.rank):
        # srun binds with cgroups, under which every rank's device may be number 0.
        bound = settings.text("SLURM_GPUS_PER_TASK")
        return bool(bound) or settings.text("SLURM_GPUS_ON_NODE") != "1"
    mark = launchers.own_mark(job)
    common = (mark and processes.launcher_environment(mark)) or {}
    values = {name: settings.text(name) for name in _VISIBILITY}
    return any(
        _names_one_device(value) and value != common.get(name, "").strip()
        for name, value in values.items()
    )


def _names_one_device(value: str) -> bool:
    """Returns whether the value of a variable such as CUDA_VISIBLE_DEVICES names one device.

    3, GPU-8f6c…, 1.0 and level_zero:3 do, and 0,1, all and level_zero:gpu do not.
    """
    return bool(re.fullmatch(r"(\w+:)?\d+(\.\d+)*,?|(GPU|MIG)-[^,]+,?", value))


def _start_mpi_for_oneccl() -> None:
    """Starts MPI under CCL_KVS_MODE=mpi, where oneCCL would call it unstarted and abort."""
    if settings.text("CCL_KVS_MODE").lower() != "mpi":
        return
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI library
        raise SettingError(
            f"with CCL_KVS_MODE=mpi, oneCCL needs mpi4py to start MPI ({error}). "
            "Install mpi4py for this system's MPI, or unset CCL_KVS_MODE"
        ) from error
    if not mpi.Is_initialized():  # the import does it, unless mpi4py is set not to
        mpi.Init_thread()


def _oneccl_backend(preferred: str) -> str:
    """Returns "xccl" or "ccl": the preferred binding of oneCCL if installed, else the other."""
    native = getattr(dist, "is_xccl_available", lambda: False)()
    if native and preferred == "xccl":
        return "xccl"
    if importlib.util.find_spec(_CCL_BINDINGS):
        importlib.import_module(_CCL_BINDINGS)  # registers the backend with torch
        return "ccl"
    if native:
        return "xccl"
    raise SettingError(
        f"torch {torch.__version__} has no xccl backend. "
        "Use torch 2.8 or later for XPU, or install oneccl_bind_pt"
    )
