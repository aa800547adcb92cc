"""The loader with each vendor's real compiler and runtime. No GPU is needed, and none is used."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from toolchains import require

from megatron_kernels import settings
from megatron_kernels.backends import KernelSpec
from megatron_kernels.errors import BuildError, SettingError

pytestmark = pytest.mark.toolchain

TINY = KernelSpec("tiny", "tiny.h", "100")


def load(backend, arch):
    return backend.load(TINY, backend.build_targets([arch])[0])


def build(backend, arch):
    return backend.build([TINY], backend.build_targets([arch])[0])[0]


def dynamic_section(library):
    return subprocess.run(["readelf", "-d", library], capture_output=True, text=True).stdout


def test_gxx_in_an_awkward_folder(tiny_backend, awkward, monkeypatch):
    (awkward / "g++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv("CXX", str(awkward / "g++"))
    monkeypatch.setattr(tempfile, "tempdir", str(awkward))
    assert load(tiny_backend("cuda-emulated"), "sm_90").answer() == 132


def test_sanitizers_without_their_runtime_are_an_error_and_not_an_abort(new_process, monkeypatch):
    monkeypatch.setenv(settings.SANITIZE, "1")
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    (error,) = new_process(
        "try: load('cuda-emulated', 'sm_90')\nexcept ValueError as error: print(error)"
    )
    assert "LD_PRELOAD" in error


def test_nvcc_builds_a_library_that_needs_no_toolkit(tiny_backend, monkeypatch):
    require("nvcc")
    assert "libcud" not in dynamic_section(build(tiny_backend("cuda"), "sm_80"))
    monkeypatch.setenv("CUDA_HOME", "/nonexistent")
    assert load(tiny_backend("cuda"), "sm_80").answer() == 132


@pytest.mark.parametrize(
    ("toolchain", "name", "arch", "tool", "remedy"),
    [
        ("nvcc", "cuda", "sm_99", r"nvcc \(.*release \d+", "CUDA_HOME"),
        ("hip", "hip", "gfx999", r"clang\+\+ \(.*version \d+", "ROCM_PATH"),
    ],
)
def test_an_architecture_that_the_toolkit_rejects(
    tiny_backend, toolchain, name, arch, tool, remedy
):
    require(toolchain)
    with pytest.raises(BuildError, match=f"(?s){tool}.*Set {remedy}.*supports {arch}") as error:
        build(tiny_backend(name), arch)
    assert len(str(error.value).splitlines()) <= 6


def test_a_host_compiler_that_nvcc_rejects(tiny_backend, tmp_path, monkeypatch):
    require("nvcc")
    too_new = tmp_path / "g++"
    too_new.write_text(f'#!/bin/sh\nexec {shutil.which("g++")} -U__GNUC__ -D__GNUC__=99 "$@"\n')
    too_new.chmod(0o755)
    monkeypatch.setenv("CXX", str(too_new))
    with pytest.raises(BuildError, match=r"(?s)unsupported GNU version.*CXX") as error:
        build(tiny_backend("cuda"), "sm_90")
    assert f"it is now {too_new}" in str(error.value)


@pytest.mark.parametrize("setting", ["CUDA_HOME", "CXX", "TMPDIR"])
def test_nvcc_is_given_no_path_that_its_shell_would_run(
    tiny_backend, awkward, monkeypatch, setting
):
    (awkward / "bin").mkdir()
    (awkward / "bin/nvcc").symlink_to(require("nvcc"))
    (awkward / "g++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv(setting, str(awkward / "g++" if setting == "CXX" else awkward))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with pytest.raises(BuildError, match=f"Set {setting} to a path with no"):
        build(tiny_backend("cuda"), "sm_90")


def test_hip_kernels_bind_to_torchs_runtime_and_map_no_other(
    tiny_backend, new_process, awkward, tmp_path, monkeypatch
):
    require("hip")
    backend = tiny_backend("hip")
    command = backend.compile_command(backend.build_targets(["gfx90a"])[0])
    root = Path(command[1].removeprefix("--rocm-path="))
    (awkward / "rocm").symlink_to(root)
    monkeypatch.setenv("ROCM_PATH", str(awkward / "rocm"))
    assert "amdhip" not in dynamic_section(build(backend, "gfx90a"))

    # As in a ROCm wheel: torch has a runtime of its own, beside the system's.
    system = (root / "lib/libamdhip64.so").resolve()
    bundled = shutil.copy(system, tmp_path / "libamdhip64.so")
    c10 = tmp_path / "libc10_hip.so"
    subprocess.run(["g++", "-shared", "-Wl,--no-as-needed", bundled, "-o", c10], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(system.parent))
    as_torch = f"""
runtime, c10 = ctypes.CDLL({str(bundled)!r}), ctypes.CDLL({str(c10)!r})
def report():
    bound_to = load("hip", "gfx90a").answer()
    print(bound_to == ctypes.cast(runtime.hipGetDevice, ctypes.c_void_p).value)
    print(*{{line.split()[-1] for line in open("/proc/self/maps") if "amdhip" in line}})
"""
    assert new_process(as_torch + "report()") == ["True", str(bundled)]
    # Even when some other package has loaded the system's too.
    assert new_process(as_torch + f"ctypes.CDLL({str(system)!r}); report()")[0] == "True"


def test_an_icpx_of_another_release_builds_and_loads_nothing(tiny_backend, torch_build):
    require("sycl")
    torch_build(xpu="20240103")
    with pytest.raises(BuildError, match=r"(?s)icpx \(.*20\d\d.*which is 2024\.1.*first on PATH"):
        build(tiny_backend("sycl"), "pvc")
    assert not list(settings.cache_folder().rglob("*.so"))


def test_sycl_cpu_runs_after_torch_is_imported(new_process, awkward, monkeypatch):
    require("sycl")
    (awkward / "toolchains").symlink_to(settings.toolchains_folder())
    monkeypatch.setenv(settings.TOOLCHAINS, str(awkward / "toolchains"))
    code = "torch.ones(64, 64).matmul(torch.ones(64, 64)); print(load('sycl-cpu', 'cpu').answer())"
    assert new_process(code) == ["116"]


def test_a_library_for_max_gpus_has_machine_code_and_no_runtime_of_its_own(tiny_backend):
    require("sycl")
    require("ocloc")
    library = build(tiny_backend("sycl"), "pvc")
    assert b".ze_info" in library.read_bytes()
    assert "libsycl.so" in dynamic_section(library)
    assert "PATH)" not in dynamic_section(library)


def test_the_torch_backend_has_nothing_to_build(tiny_backend):
    with pytest.raises(SettingError, match="compiles nothing"):
        build(tiny_backend("torch"), "sm_90")
