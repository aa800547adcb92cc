"""NVIDIA GPUs, through nvcc."""

import os
import re
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import torch

from megatron_kernels import jit, settings, torch_private
from megatron_kernels.backends import environment, host
from megatron_kernels.backends.base import Backend, Target
from megatron_kernels.errors import BuildError, SettingError

# KiB of shared memory that a block can opt in to, by compute capability. Any GPU has 48.
_SHARED_KIB = {
    **{70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99},
    **{90: 227, 100: 227, 101: 227, 103: 227, 110: 227, 120: 99, 121: 99},
}
# The first CUDA that builds for each, as its CUDART_VERSION. Any other needs 11.0, for C++17.
_FIRST_CUDA = {
    **{86: 11010, 87: 11040, 89: 11080, 90: 11080, 100: 12080, 101: 12080, 120: 12080},
    **{103: 12090, 121: 12090, 110: 13000},
}
# Unless nvvm and crt are named, pip takes their newest releases, whose output ptxas refuses.
_WHEELS = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-cccl")
# The names that TORCH_CUDA_ARCH_LIST accepts.
_FAMILIES = {
    "pascal": (60, 61),
    "volta": (70,),
    "turing": (75,),
    "ampere": (80, 86),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 103, 120, 121),
}


def nvidia_target(capability: int) -> Target:
    return Target(
        vendor="nvidia",
        arch=f"sm_{capability}",
        lanes=32,
        shared_bytes=_SHARED_KIB.get(capability, 48) * 1024,
        max_threads=1024,
        max_grid_threads=(2**31 - 1) * 128,  # CUDA limits blocks, and ours have 128 threads or more
    )


class TorchCudaBackend(Backend):
    """Devices and streams of `torch.cuda`, which ROCm builds of torch use too."""

    device_type = "cuda"

    def is_native(self) -> bool:
        """Whether this torch's `cuda` devices are this vendor's."""
        return not torch.version.hip

    def devices(self) -> list[torch.device]:
        count = torch.cuda.device_count() if self.is_native() else 0
        return [torch.device("cuda", index) for index in range(count)]

    def device_name(self, device: torch.device) -> str:
        return torch.cuda.get_device_properties(device).name

    def stream(self, device: torch.device) -> int:
        index = device.index
        return torch_private.cuda_raw_stream(
            torch.cuda.current_device() if index is None else index
        )

    def device_guard(self, device: torch.device) -> AbstractContextManager[Any] | None:
        index = device.index
        if index is None or index == torch_private.cuda_device_index():
            return None
        return torch.cuda.device(index)


class CudaBackend(TorchCudaBackend):
    name = "cuda"
    launch_header = "cuda/launch.cuh"
    source_suffix = ".cu"
    # With a runtime of its own, a library works beside a torch built for any other CUDA version.
    link_flags = ("-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL,--strip-all")
    line_info_flags = ("-lineinfo",)
    option_variables = environment.NVCC_OPTIONS
    arch_setting = "TORCH_CUDA_ARCH_LIST"
    arch_example = "sm_90"
    launch_remedies: ClassVar = {
        "driver version is insufficient|unsupported toolchain|requires a newer driver": (
            "The NVIDIA driver is missing, or older than the nvcc that built this kernel. Set "
            "CUDA_HOME to a toolkit no newer than the CUDA version that nvidia-smi shows."
        ),
        "no kernel image|invalid device function|kernel image is invalid": (
            "The kernel was not built for this GPU and driver. Run `megatron-kernels cache "
            "--clear`, and build with the CUDA toolkit that matches torch.version.cuda."
        ),
        "illegal memory access|device-side assert|launch failure": (
            "An earlier kernel may be at fault: run with CUDA_LAUNCH_BLOCKING=1 to find it."
        ),
    }

    def device_arch(self, device: torch.device) -> str:
        properties = torch.cuda.get_device_properties(device)
        return f"sm_{properties.major}{properties.minor}"

    def targets_named(self, arch: str) -> list[Target]:
        # Each GPU gets machine code of its own, so +PTX and the a and f variants add nothing.
        name = arch.removesuffix("+ptx")
        if match := re.fullmatch(r"(?:sm_?|compute_)?([5-9]|[1-4]\d)\.?(\d)[af]?", name):
            return [nvidia_target(int(match[1] + match[2]))]
        if name in _FAMILIES:
            return [nvidia_target(capability) for capability in _FAMILIES[name]]
        raise SettingError(
            f"{arch!r} is not an NVIDIA architecture; valid values are a compute capability "
            f"(8.0, 9.0+PTX, sm_90), native, {', '.join(_FAMILIES)}"
        )

    def flags(self, target: Target) -> list[str]:
        return [
            "-O3",
            f"-gencode=arch={target.arch.replace('sm', 'compute')},code={target.arch}",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
        ]

    def runtime_version(self) -> str:
        # The driver that runs this torch runs any toolkit of the same major version.
        return (torch.version.cuda or "").partition(".")[0]

    def find_compiler(self, target: Target) -> jit.Compiler:
        nvcc, *others = _find_nvccs(target)
        # nvcc takes one program, so `ccache g++ -g` comes down to g++.
        programs = [host.which(word) for word in host.cxx() if not word.startswith("-")]
        cxx = [program for program in programs if program][-1]
        # NVIDIA's wheels have lib/ where nvcc looks for lib64/.
        lib = nvcc.resolve().parents[1] / "lib"
        remedy = (
            f"Set CUDA_HOME to a CUDA toolkit that supports {target.arch}, "
            f"and CXX to a host compiler that the toolkit accepts (it is now {cxx})."
        )
        if others:
            remedy += f" There is also {' and '.join(str(other.parents[1]) for other in others)}."
        if nvcc.match("nvidia/cu*/bin/nvcc"):
            remedy += f" This nvcc is from pip, where its parts can differ: {_how_to_get_nvcc()}."
        return jit.Compiler(
            command=(str(nvcc), "-ccbin", str(cxx)),
            link_flags=(f"-L{lib}",) if (lib / "libcudart_static.a").exists() else (),
            remedy=remedy,
        )

    def check_compiler(self, compiler: jit.Compiler) -> None:
        # nvcc runs its tools through a shell, with these paths in double quotes.
        nvcc, _, cxx = compiler.command
        paths = {"CUDA_HOME": nvcc, "CXX": cxx, "TMPDIR": tempfile.gettempdir()}
        for setting, path in paths.items():
            for spelling in (path, os.path.realpath(path)):
                if re.search(r"[$`\\]", spelling):
                    raise BuildError(
                        f"nvcc would have a shell expand {spelling}. "
                        f"Set {setting} to a path with no $, ` or \\ in it"
                    )


def _find_nvccs(target: Target) -> list[Path]:
    """Returns every nvcc that may be used, the best for this GPU first."""
    for setting in ("CUDA_HOME", "CUDA_PATH"):
        if home := settings.path(setting):
            if nvcc := host.first_program([home / "bin/nvcc"]):
                return [nvcc]
            raise BuildError(
                f"{setting} is {home}, which has no bin/nvcc. Set it to a CUDA toolkit, or unset it"
            )
    major = (torch.version.cuda or "*").partition(".")[0]
    places = [
        host.which("nvcc"),
        Path("/usr/local/cuda/bin/nvcc"),
        *host.in_site_packages(f"nvidia/cu{major}/bin/nvcc"),
        settings.toolchains_folder() / "cuda/bin/nvcc",
    ]
    found: dict[Path, Path] = {}
    for nvcc in filter(None, (host.first_program([place]) for place in places)):
        found.setdefault(nvcc.resolve(), nvcc)
    if not found:
        raise BuildError(f"nvcc was not found. {_how_to_get_nvcc()}")
    nvccs = list(found.values())
    return sorted(nvccs, key=lambda nvcc: _drawbacks(nvcc, target)) if nvccs[1:] else nvccs


def _drawbacks(nvcc: Path, target: Target) -> tuple[bool, bool]:
    """Returns whether this nvcc cannot build for the GPU, and whether it may need a newer driver.

    The version comes from a header, since a warm start runs no subprocess.
    """
    root = nvcc.resolve().parents[1]
    headers = [
        *root.glob("include/cuda_runtime_api.h"),
        *root.glob("targets/*/*/cuda_runtime_api.h"),
    ]
    found = headers and re.search(rb"#define +CUDART_VERSION +(\d+)", headers[0].read_bytes())
    if not found:
        return False, False
    version, capability = int(found[1]), int(target.arch.removeprefix("sm_"))
    dropped = version >= 13000 and capability < 75
    torchs = (torch.version.cuda or "99").partition(".")[0]
    return dropped or version < _FIRST_CUDA.get(capability, 11000), version // 1000 > int(torchs)


def _how_to_get_nvcc() -> str:
    version = torch.version.cuda or "13.0"
    if int(version.partition(".")[0]) < 13:
        return (
            f"Install a CUDA {version} toolkit, or load its module, and set CUDA_HOME. "
            "pip has nvcc only for a torch that is built for CUDA 13 or later"
        )
    wheels = " ".join(f"'{wheel}=={version}.*'" for wheel in _WHEELS)
    return f"Run `pip install {wheels}`, or set CUDA_HOME to a CUDA toolkit"
