"""AMD GPUs, through ROCm's clang."""

import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import torch

from megatron_kernels import jit, settings
from megatron_kernels.backends import environment, host
from megatron_kernels.backends.base import Target
from megatron_kernels.backends.cuda import TorchCudaBackend
from megatron_kernels.errors import BuildError, SettingError

# Where clang is in ROCm 6 and 7 and AMD's wheels, in ROCm 5, and in a conda environment.
_CLANG = ("lib/llvm/bin/clang++", "llvm/bin/clang++", "bin/clang++")
_BITCODE = ("amdgcn/bitcode", "lib/llvm/amdgcn/bitcode", "lib/amdgcn/bitcode")


def amd_target(arch: str) -> Target:
    return Target(
        vendor="amd",
        arch=arch,
        lanes=64 if arch.startswith("gfx9") else 32,  # CDNA, or RDNA
        shared_bytes=64 * 1024,
        max_threads=1024,
        max_grid_threads=2**32 - 1,
    )


class HipBackend(TorchCudaBackend):
    name = "hip"
    launch_header = "hip/launch.cuh"
    source_suffix = ".hip"
    # The library binds to torch's HIP runtime when it is loaded. A second runtime in the process
    # would not know torch's streams.
    link_flags = ("-shared", "-no-hip-rt")
    option_variables = environment.CLANG_OPTIONS
    arch_setting = "PYTORCH_ROCM_ARCH"
    arch_example = "gfx90a"
    launch_remedies: ClassVar = {
        "no kernel image|invalid device function|NoBinaryForGpu|shared object init": (
            "The kernel was not built for this GPU and runtime. Set ROCM_PATH to the ROCm that "
            "matches torch.version.hip, and check HSA_OVERRIDE_GFX_VERSION."
        ),
        "no ROCm-capable device|hipErrorNoDevice": (
            "Check that the job was given a GPU, and ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES."
        ),
    }

    def is_native(self) -> bool:
        return bool(torch.version.hip)

    def device_arch(self, device: torch.device) -> str:
        return torch.cuda.get_device_properties(device).gcnArchName

    def targets_named(self, arch: str) -> list[Target]:
        # Code built without naming xnack or sramecc runs with either setting of them.
        if match := re.fullmatch(r"(gfx(?:9|1\d)\d[0-9a-f])(:\w+[+-])*", arch):
            return [amd_target(match[1])]
        raise SettingError(
            f"{arch!r} is not an AMD architecture; valid values are native and names from gfx900 "
            "on, such as gfx90a (MI250X), gfx942 (MI300) and gfx1100"
        )

    def flags(self, target: Target) -> list[str]:
        return [
            "-xhip",
            "-O3",
            f"--offload-arch={target.arch}",
            # Newer compilers default to version 6, which older runtimes cannot load.
            "-mcode-object-version=5",
            "-fPIC",
            "-fvisibility=hidden",
        ]

    def runtime_version(self) -> str:
        return ".".join((torch.version.hip or "").split(".")[:2])

    def find_compiler(self, target: Target) -> jit.Compiler:
        searched = list(dict.fromkeys(_rocm_roots()))
        # Spack installs clang apart from HIP, and tells hipcc so with this variable.
        named_clang = (folder := settings.path("HIP_CLANG_PATH")) and folder / "clang++"
        for root in searched:
            clang = host.first_program([named_clang, *(root / place for place in _CLANG)])
            if clang and (root / "include/hip/hip_runtime.h").is_file():
                places = [*(root / p for p in _BITCODE), settings.path("HIP_DEVICE_LIB_PATH")]
                bitcode = [place for place in places if place and place.is_dir()]
                return jit.Compiler(
                    command=(
                        str(clang),
                        f"--rocm-path={root}",
                        f"--hip-path={root}",  # or a stale HIP_PATH would win
                        *(f"--hip-device-lib-path={found}" for found in bitcode[:1]),
                    ),
                    remedy=f"Set ROCM_PATH to a ROCm, 5.7 or later, that supports {target.arch}.",
                )
        raise BuildError(
            f"no ROCm with clang++ and the HIP headers is in {', '.join(map(str, searched))}. "
            "Set ROCM_PATH to one, load your system's rocm module, or use a container that has "
            "ROCm's compiler"
        )

    def prepare_runtime(self) -> None:
        # Another package, such as a GPU-aware MPI, may have brought a second runtime.
        torch_hip = host.loaded_library("libc10_hip")
        runtime = torch_hip and host.provider("hipGetDevice", torch_hip)
        runtime = runtime or host.loaded_library("libamdhip64")
        if runtime is None:
            raise BuildError(
                f"torch {torch.__version__} has loaded no HIP runtime, so HIP kernels can be built "
                "but not run. Install a ROCm build of torch, or use the hip-emulated backend"
            )
        ctypes.CDLL(str(runtime), mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)


def _rocm_roots() -> Iterator[Path]:
    """Yields the folders that may hold ROCm, in torch's order, or only the one the user names."""
    if root := settings.path("ROCM_HOME") or settings.path("ROCM_PATH"):
        yield root
        return
    yield from host.in_site_packages("_rocm_sdk_core")
    if hipcc := host.which("hipcc"):
        root = hipcc.resolve().parents[1]
        yield root.parent if root.name == "hip" else root
    yield Path("/opt/rocm")
    yield settings.toolchains_folder() / "rocm"
