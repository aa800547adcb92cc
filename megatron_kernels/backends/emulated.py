"""The CUDA and HIP sources, compiled for the CPU against the stand-ins in csrc/emulator."""

import ctypes
import os
import re
from typing import ClassVar

import torch

from megatron_kernels import jit, settings
from megatron_kernels.backends import host
from megatron_kernels.backends.base import Backend, Target
from megatron_kernels.backends.cuda import CudaBackend, nvidia_target
from megatron_kernels.backends.hip import HipBackend, amd_target
from megatron_kernels.errors import SettingError

_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"]


class EmulatedBackend(Backend):
    emulated = True
    include_path = (".", "emulator")
    line_info_flags = ("-g",)
    gpu: ClassVar[Target]

    def device_name(self, device: torch.device) -> str:
        return f"{self.gpu.arch} emulated on the CPU"

    def device_arch(self, device: torch.device) -> str:
        return self.gpu.arch

    def targets_named(self, arch: str) -> list[Target]:
        if arch != self.gpu.arch:
            raise SettingError(f"{self.name} cannot emulate {arch!r}, only {self.gpu.arch}")
        return [self.gpu]

    def flags(self, target: Target) -> list[str]:
        return [
            "-Og",  # compiling takes far longer than running, and this is quicker than -O0 too
            "-fno-strict-aliasing",
            "-ffp-contract=off",
            "-fPIC",
            "-fvisibility=hidden",
            f"-DMK_EMULATED_SHARED_BYTES={target.shared_bytes}",
            *(_SANITIZERS if settings.flag(settings.SANITIZE) else ()),
        ]

    def variables(self) -> dict[str, str]:
        cxx = settings.text("CXX")
        return {"CXX": cxx} if re.search(r"\s-", cxx) else {}  # as in `g++ -O0`

    def find_compiler(self, target: Target) -> jit.Compiler:
        # Under a preloaded ASan the compiler itself is slow, and fails on its own leaks.
        preloaded = re.split("[ :]", os.environ.get("LD_PRELOAD", ""))
        return jit.Compiler(
            command=tuple(host.cxx()),
            remedy="Set CXX to a compiler with C++17, such as g++ 9 or later.",
            environment={"LD_PRELOAD": ":".join(p for p in preloaded if "asan" not in p)},
        )

    def prepare_runtime(self) -> None:
        # ASan aborts the process unless it was the first library loaded.
        if settings.flag(settings.SANITIZE) and not hasattr(ctypes.CDLL(None), "__asan_init"):
            raise SettingError(
                f"{settings.SANITIZE} needs AddressSanitizer in the process from its start. Run "
                'with LD_PRELOAD="$(g++ -print-file-name=libasan.so) '
                '$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0'
            )


class CudaEmulatedBackend(EmulatedBackend):
    name = "cuda-emulated"
    launch_header = CudaBackend.launch_header
    gpu = nvidia_target(90)


class HipEmulatedBackend(EmulatedBackend):
    name = "hip-emulated"
    launch_header = HipBackend.launch_header
    gpu = amd_target("gfx90a")
