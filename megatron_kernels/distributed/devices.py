"""Which device a rank takes, and which communication backend serves it."""

import dataclasses
import importlib
import importlib.util

import torch
import torch.distributed as dist

from megatron_kernels import settings
from megatron_kernels.distributed import launchers
from megatron_kernels.errors import SettingError

_DEVICE_TYPES = {"nccl": "cuda", "xccl": "xpu", "ccl": "xpu", "gloo": "cpu"}
_CCL_BINDINGS = "oneccl_bindings_for_pytorch"


def accelerator_type() -> str:
    """`cuda` (ROCm too), `xpu` or `cpu`, found without creating a context on any GPU."""
    return next((kind for kind in ("cuda", "xpu") if _device_count(kind)), "cpu")


def choose_backend(name: str | None) -> tuple[str, str]:
    """torch's name for the backend, and the type of device that it serves."""
    if name is None:
        name = next(each for each, kind in _DEVICE_TYPES.items() if kind == accelerator_type())
    name = settings.choose("the distributed backend", name, tuple(_DEVICE_TYPES))
    kind = _DEVICE_TYPES[name]
    if kind != "cpu" and not _device_count(kind):
        raise SettingError(
            f"the {name} backend needs a {kind} device, and torch {torch.__version__} sees none. "
            "Check the job's GPU request and the torch build, or use gloo"
        )
    return (_oneccl_backend(name) if kind == "xpu" else name), kind


def device_for(job: launchers.Job, kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    count = _device_count(kind)
    if count == 1:  # as under `srun --gpus-per-task=1`, where each rank sees only its own
        return torch.device(kind, 0)
    if job.local_rank >= count:
        raise SettingError(
            f"local rank {job.local_rank} has no device: its node shows {count}. "
            f"Start at most {count} ranks a node"
        )
    return torch.device(kind, job.local_rank)


def export_job(kind: str | None = None) -> launchers.Job:
    """Hands this process's place to torch, DeepSpeed and Megatron through the environment."""
    job = launchers.current_job()
    index = device_for(job, kind or accelerator_type()).index
    # DeepSpeed takes LOCAL_RANK for the index of the device.
    launchers.export(job if index is None else dataclasses.replace(job, local_rank=index))
    return job


def make_current(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).set_device(device)


def _device_count(kind: str) -> int:
    return int(getattr(torch, kind).device_count())


def _oneccl_backend(preferred: str) -> str:
    """xccl and ccl are two bindings of one library, so either stands in for the other."""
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
