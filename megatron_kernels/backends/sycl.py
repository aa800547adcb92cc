"""Intel GPUs, and the OpenCL CPU device that stands in for them, through icpx."""

import ctypes
import os
import re
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch

from megatron_kernels import jit, settings, torch_private
from megatron_kernels.backends import environment, host
from megatron_kernels.backends.base import Backend, Target
from megatron_kernels.errors import BuildError, SettingError

# Max GPUs get machine code. The others share SPIR-V, which their driver compiles.
_MAX, _PORTABLE = "pvc", "spir64"
_OTHER_GPUS = r"(xe\d?|dg2|acm|ats|arl|bmg|lnl|mtl|ptl|wcl|nvl|cri)\b.*"
_CPU_RUNTIME = (
    "Install oneAPI's compiler with its OpenCL CPU runtime (on conda-forge, dpcpp_linux-64 and "
    "intel-opencl-rt), and put its icpx on PATH"
)


@cache
def intel_target(arch: str, lanes: int) -> Target:
    return Target(
        vendor="intel",
        arch=arch,
        lanes=lanes,
        shared_bytes=(128 if arch == _MAX else 64) * 1024,
        max_threads=1024,
        max_grid_threads=2**31 - 1,  # icpx assumes that a work-item's id fits an int
    )


class IcpxBackend(Backend):
    """The base of the two backends that compile with icpx: Intel GPUs and the CPU device."""

    launch_header = "sycl/launch.h"
    # torch brings libsycl, but not Intel's math libraries. There is no run path: a library must
    # bind to the SYCL runtime that is already loaded.
    link_flags = ("-shared", "-static-intel")
    option_variables = environment.ICPX_OPTIONS

    def target(self, device: torch.device) -> Target:
        return intel_target(super().target(device).arch, settings.sub_group())

    def flags(self, target: Target) -> list[str]:
        return [
            "-fsycl",
            "-O2",
            "-fp-model=precise",  # icpx defaults to fast math
            "-fPIC",
            "-fvisibility=hidden",
            *_preview_flags(),
        ]

    def runtime_version(self) -> str:
        """The oneAPI release of torch's runtime, or where that is unknown the runtime's name."""
        built_with = str(getattr(torch.version, "xpu", None) or "")
        if re.fullmatch(r"\d{8}", built_with):  # 20250302 is 2025.3.2
            return f"{built_with[:4]}.{int(built_with[4:6])}"
        runtime = _torch_runtime()
        if runtime is None:
            return ""
        # An older torch does not say, but Intel's wheel or install folder does.
        wheels = runtime.parent.glob("python*/site-packages/intel_sycl_rt-*.dist-info")
        for place in (*(wheel.name for wheel in wheels), str(runtime)):
            if release := re.search(r"(?:^intel_sycl_rt-|/compiler/)(20\d\d\.\d+)", place):
                return release[1]
        return runtime.name

    def check_compiler(self, compiler: jit.Compiler) -> None:
        # Runtimes of different releases share a soname, so the loader would not catch this.
        wanted = self.runtime_version()
        if wanted.startswith("libsycl"):
            matches = (_lib_folder(Path(compiler.command[0])) / wanted).exists()
        else:
            matches = not wanted or f" {wanted}." in compiler.version
        if not matches:
            raise compiler.error(
                f"does not match the SYCL runtime of torch {torch.__version__}, which is {wanted}.",
                "Put the icpx of that oneAPI release first on PATH.",
            )


class SyclBackend(IcpxBackend):
    name = "sycl"
    device_type = "xpu"
    arch_setting = "TORCH_XPU_ARCH_LIST"
    arch_example = _MAX
    launch_remedies: ClassVar = {
        "sub.?group size": f"Set {settings.SUB_GROUP} to a size that this GPU has, 16 or 32.",
        "program was built for|build.program.failure|invalid.binary": (
            "The GPU driver could not compile or load the kernel. Install the driver release "
            "that PyTorch's XPU instructions name."
        ),
    }

    def devices(self) -> list[torch.device]:
        return [torch.device("xpu", index) for index in range(torch.xpu.device_count())]

    def device_name(self, device: torch.device) -> str:
        return torch.xpu.get_device_properties(device).name

    def device_arch(self, device: torch.device) -> str:
        name = self.device_name(device)
        # The 1550VG is another chip, which pvc's machine code does not fit.
        return _MAX if "GPU Max" in name and "VG" not in name else _PORTABLE

    def targets_named(self, arch: str) -> list[Target]:
        if arch not in (_MAX, _PORTABLE, "pvc-vg") and not re.fullmatch(_OTHER_GPUS, arch):
            raise SettingError(
                f"{arch!r} is not an Intel architecture; valid values are native, {_MAX} (Max "
                f"GPUs), and {_PORTABLE} or a name such as bmg, dg2 or lnl-m (all other GPUs)"
            )
        return [intel_target(_MAX if arch == _MAX else _PORTABLE, settings.sub_group())]

    def stream(self, device: torch.device) -> int:
        if device.index is not None and torch_private.xpu_raw_stream:
            return torch_private.xpu_raw_stream(device.index)
        queue = torch.xpu.current_stream(device).sycl_queue
        return queue if isinstance(queue, int) else _capsule_pointer(queue)

    def device_guard(self, device: torch.device) -> AbstractContextManager[Any] | None:
        return None  # a queue carries its device

    def find_compiler(self, target: Target) -> jit.Compiler:
        command = [str(_find_icpx())]
        environment = {}
        remedy = "Put the icpx that matches torch.version.xpu first on PATH."
        ocloc = host.first_program(
            [settings.toolchains_folder() / "ocloc/bin/ocloc", host.which("ocloc")]
        )
        # Without ocloc the library holds only SPIR-V: as fast, but compiled at its first launch.
        if target.arch == _MAX and ocloc:
            command += ["-fsycl-targets=spir64_gen,spir64"]
            command += ["-Xsycl-target-backend=spir64_gen", f"-device {_MAX}"]
            environment["PATH"] = f"{ocloc.parent}:{os.environ.get('PATH', os.defpath)}"
            remedy += f" If {ocloc} is what failed, update it or take it off PATH."
        return jit.Compiler(tuple(command), remedy, environment=environment)

    def prepare_runtime(self) -> None:
        if host.loaded_library("libsycl") is None:
            raise BuildError(
                f"torch {torch.__version__} has loaded no SYCL runtime, so SYCL kernels can be "
                "built but not run. Install an XPU build of torch, or use the sycl-cpu backend"
            )


class SyclCpuBackend(IcpxBackend):
    name = "sycl-cpu"
    launch_remedies: ClassVar = {
        "no device of requested type": (
            f"Intel's OpenCL CPU runtime did not load. {_CPU_RUNTIME}. "
            "Unset ONEAPI_DEVICE_SELECTOR."
        ),
    }

    def device_name(self, device: torch.device) -> str:
        return "OpenCL CPU device"

    def device_arch(self, device: torch.device) -> str:
        return "cpu"

    def targets_named(self, arch: str) -> list[Target]:
        if arch != "cpu":
            raise SettingError(f"{self.name} cannot build for {arch!r}, only for cpu")
        return [intel_target(arch, settings.sub_group())]

    def flags(self, target: Target) -> list[str]:
        return [*super().flags(target), "-DMK_SYCL_CPU"]

    def find_compiler(self, target: Target) -> jit.Compiler:
        return jit.Compiler(
            command=(str(_find_icpx()),),
            remedy="Put another icpx first on PATH; that of oneAPI 2025.3 is known to work.",
        )

    def prepare_runtime(self) -> None:
        # Loaded first, this TBB is the one that the OpenCL runtime gets; see the install script.
        tbb = settings.toolchains_folder() / "tbb/lib/libtbb.so.12"
        try:
            if tbb.exists() and host.loaded_library("libtbb") is None:
                ctypes.CDLL(str(tbb))
            if host.loaded_library("libsycl") is None:
                ctypes.CDLL(str(_lib_folder(_find_icpx()) / "libsycl.so"))
        except OSError as error:
            raise BuildError(f"cannot load the SYCL runtime: {error}. {_CPU_RUNTIME}") from None


def _torch_runtime() -> Path | None:
    # With any other torch, a SYCL runtime in the process is the one that sycl-cpu loaded.
    return host.loaded_library("libsycl") if torch_private.built_for_xpu() else None


def _preview_flags() -> list[str]:
    """Returns the flags for SYCL's preview runtime if torch has loaded it, and otherwise none.

    torch used it before oneAPI 2025, and its types are laid out differently.
    """
    runtime = _torch_runtime()
    if runtime is None or "preview" not in runtime.name:
        return []
    cxx11_abi = int(torch.compiled_with_cxx11_abi())
    return ["-fpreview-breaking-changes", f"-D_GLIBCXX_USE_CXX11_ABI={cxx11_abi}"]


def _find_icpx() -> Path:
    icpx = host.first_program([host.which("icpx"), settings.toolchains_folder() / "sycl/bin/icpx"])
    if icpx is None:
        raise BuildError(
            "icpx was not found. Install oneAPI's DPC++ compiler and put it on PATH: source its "
            "setvars.sh, or load its module"
        )
    return icpx


def _lib_folder(icpx: Path) -> Path:
    return icpx.resolve().parents[1] / "lib"


def _capsule_pointer(capsule: object) -> int:
    """Returns the address in a capsule, which is how Intel's extension used to give a queue."""
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
