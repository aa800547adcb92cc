"""The backend and the device that the checks and the benchmark run on."""

import torch

from megatron_kernels import backends
from megatron_kernels.backends import Backend
from megatron_kernels.errors import SettingError


def runnable_backend() -> Backend:
    """Returns the backend of the current GPU or, with no GPU, the CUDA emulator."""
    with backends.use_backend("auto"):
        native = backends.backend_for(backends.default_device())
    return native if native.compiled else backends.get_backend("cuda-emulated")


def device_for(chosen: Backend) -> torch.device:
    default = backends.default_device()
    if not chosen.compiled:
        return default
    devices = chosen.devices()
    if not devices:
        raise SettingError(
            f"no GPU for the {chosen.name} backend is visible. Run this on a compute node, or "
            "choose a backend that runs on the CPU: cuda-emulated, hip-emulated or sycl-cpu"
        )
    return default if default in devices else devices[0]
