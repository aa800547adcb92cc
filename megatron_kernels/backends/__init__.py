"""The backends, one file a vendor, and the choice between them."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from megatron_kernels import settings
from megatron_kernels.backends.base import CSRC, Backend, KernelSpec, Target, TorchBackend
from megatron_kernels.backends.cuda import CudaBackend
from megatron_kernels.backends.emulated import CudaEmulatedBackend, HipEmulatedBackend
from megatron_kernels.backends.hip import HipBackend
from megatron_kernels.backends.sycl import SyclBackend, SyclCpuBackend
from megatron_kernels.errors import SettingError

__all__ = [
    "BACKEND_NAMES",
    "CSRC",
    "Backend",
    "KernelSpec",
    "Target",
    "backend_for",
    "default_device",
    "explain_choice",
    "get_backend",
    "selected",
    "use_backend",
]

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 4):
    raise ImportError(f"megatron_kernels needs torch 2.4 or later, and found {torch.__version__}")

_BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        CudaBackend(),
        HipBackend(),
        SyclBackend(),
        TorchBackend(),
        CudaEmulatedBackend(),
        HipEmulatedBackend(),
        SyclCpuBackend(),
    )
}
BACKEND_NAMES = tuple(_BACKENDS)
_CHOICES = ("auto", *BACKEND_NAMES)

_blocks: dict[object, str] = {}  # the open `use_backend` blocks, in order of entry
_blocks_lock = threading.Lock()
_override: str | None = None  # the backend that the latest open block names
_chosen: dict[tuple[str | None, torch.device], Backend] = {}


def get_backend(name: str) -> Backend:
    return _BACKENDS[settings.choose("the backend", name, BACKEND_NAMES)]


def selected() -> str:
    """The backend that `use_backend` or the setting asks for, or "auto"."""
    return _override or settings.choose(
        settings.BACKEND, settings.text(settings.BACKEND) or "auto", _CHOICES
    )


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Overrides MEGATRON_KERNELS_BACKEND in every thread, since backward has its own thread.

    Where blocks overlap, the one entered last decides for as long as it is open.
    """
    global _override
    block, name = object(), settings.choose("the backend", name, _CHOICES)
    with _blocks_lock:
        _override = _blocks[block] = name
    try:
        yield
    finally:
        with _blocks_lock:
            del _blocks[block]
            _override = next(reversed(_blocks.values()), None)


def backend_for(tensor_or_device: torch.Tensor | torch.device | str) -> Backend:
    """The backend that runs the ops on this tensor or device, given MEGATRON_KERNELS_BACKEND.

    `auto` goes by the device, and `torch` serves any. A CPU stand-in takes CPU tensors and leaves
    the rest to `auto`. A GPU backend refuses a tensor that is not on its vendor's GPU.
    """
    if isinstance(tensor_or_device, torch.Tensor):
        device = tensor_or_device.device
    elif isinstance(tensor_or_device, torch.device):
        device = tensor_or_device
    elif isinstance(tensor_or_device, str):
        device = torch.device(tensor_or_device)
    else:
        raise TypeError(f"expected a tensor or a device, got {type(tensor_or_device).__name__}")
    key = (_override or os.environ.get(settings.BACKEND), device)
    backend = _chosen.get(key)
    if backend is None:
        backend = _chosen[key] = _choose(key[0], device.type)
    return backend


def explain_choice(device: torch.device) -> str:
    """Says in a few words why `backend_for` picks its backend for this device."""
    backend = backend_for(device)
    if backend.name == selected():
        return "asked for" if _override else f"{settings.BACKEND} asks for it"
    return {
        "cuda": "a cuda device, on a CUDA build of torch",
        "hip": "a cuda device, on a ROCm build of torch",
        "sycl": "an xpu device",
    }.get(backend.name, f"{device.type} tensors get the plain formulas")


def default_device() -> torch.device:
    """The current GPU, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.xpu.is_available():
        return torch.device("xpu", torch.xpu.current_device())
    return torch.device("cpu")


def _choose(setting: str | None, device_type: str) -> Backend:
    name = settings.choose(settings.BACKEND, (setting or "").strip() or "auto", _CHOICES)
    gpus = {"cuda": "hip" if torch.version.hip else "cuda", "xpu": "sycl"}
    native = _BACKENDS[gpus.get(device_type, "torch")]
    if name == "auto" or device_type == "meta":
        return native
    backend = _BACKENDS[name]
    if backend is native or not backend.compiled:
        return backend
    if backend.device_type == "cpu":
        return backend if device_type == "cpu" else native
    raise SettingError(
        f"the {name} backend cannot run a {device_type} tensor of torch {torch.__version__}. "
        f"Move the tensor to that vendor's GPU, or set {settings.BACKEND} to auto"
    )
