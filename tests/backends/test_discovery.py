"""Finding each vendor's compiler in the layouts that it is installed in. These are mock-ups."""

import ast
import pwd
import re
import shlex
import sys
from pathlib import Path

import pytest

from megatron_kernels import settings
from megatron_kernels.backends import KernelSpec, get_backend, host
from megatron_kernels.errors import BuildError
from megatron_kernels.jit import Source

HIP_HEADER = "include/hip/hip_runtime.h"
# hipcc, clang++ and the device libraries.
ROCM_LAYOUTS = {
    "5.7": ("hip/bin/hipcc", "llvm/bin/clang++", "amdgcn/bitcode"),
    "6 and 7": ("bin/hipcc", "lib/llvm/bin/clang++", "amdgcn/bitcode"),
    "7 from wheels": ("bin/hipcc", "lib/llvm/bin/clang++", "lib/llvm/amdgcn/bitcode"),
    "conda": ("bin/hipcc", "bin/clang++", "lib/amdgcn/bitcode"),
}


@pytest.fixture(autouse=True)
def bare_machine(clean_settings, monkeypatch, tmp_path):
    """Only what a test puts under tmp_path can be found."""
    which = host.shutil.which
    monkeypatch.setattr(
        host.shutil,
        "which",
        lambda name, **options: (
            None if str(name).startswith(("/usr/", "/opt/rocm")) else which(name, **options)
        ),
    )
    monkeypatch.setattr(host, "sys", type(sys)("sys"))
    host.sys.path = [str(tmp_path / "site-packages")]
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv(settings.TOOLCHAINS, str(tmp_path / "toolchains"))
    for name in ("CUDA_HOME", "ROCM_PATH"):
        monkeypatch.delenv(name, raising=False)


def program(path, says=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}'\n")
    path.chmod(0o755)
    return path


def rocm(root, layout="6 and 7"):
    hipcc, clang, bitcode = (root / place for place in ROCM_LAYOUTS[layout])
    for path in (hipcc, clang, bitcode / "ocml.bc", root / HIP_HEADER):
        program(path)
    return hipcc, clang, bitcode


def compiler(name):
    backend = get_backend(name)
    return backend.find_compiler(backend.build_targets([backend.arch_example])[0])


@pytest.mark.parametrize("layout", ROCM_LAYOUTS)
@pytest.mark.parametrize("through", ["ROCM_PATH", "ROCM_HOME", "hipcc", "wheel", "toolchains"])
def test_rocm(monkeypatch, tmp_path, layout, through):
    places = {"wheel": "site-packages/_rocm_sdk_core", "toolchains": "toolchains/rocm"}
    root = tmp_path / places.get(through, "rocm $1")
    hipcc, clang, bitcode = rocm(root, layout)
    if through == "hipcc":
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/hipcc").symlink_to(hipcc)
    elif through.startswith("ROCM"):
        monkeypatch.setenv(through, f" {root}/ ")
    assert compiler("hip").command == (
        str(clang),
        f"--rocm-path={root}",
        f"--hip-path={root}",
        f"--hip-device-lib-path={bitcode}",
    )


def test_rocm_with_clang_installed_apart(monkeypatch, tmp_path):
    program(tmp_path / "hip" / HIP_HEADER)
    clang = program(tmp_path / "llvm/bin/clang++")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "hip"))
    monkeypatch.setenv("HIP_CLANG_PATH", str(clang.parent))
    assert compiler("hip").command[0] == str(clang)


@pytest.mark.parametrize(("name", "setting"), [("hip", "ROCM_PATH"), ("cuda", "CUDA_HOME")])
def test_a_named_toolkit_is_never_swapped_for_another(monkeypatch, tmp_path, name, setting):
    rocm(tmp_path / "toolchains/rocm")
    program(tmp_path / "bin/nvcc")
    monkeypatch.setenv(setting, str(tmp_path / "typo"))
    with pytest.raises(BuildError, match="typo") as error:
        compiler(name)
    assert setting in str(error.value)


def test_nvcc_in_order_of_preference(monkeypatch, tmp_path, torch_build):
    torch_build(cuda="13.0")
    program(tmp_path / "bin/g++")
    for place in ("toolchains/cuda/bin", "site-packages/nvidia/cu13/bin", "bin", "home/bin"):
        nvcc = program(tmp_path / place / "nvcc")
        if place == "home/bin":
            monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        assert compiler("cuda").command[0] == str(nvcc)


@pytest.mark.parametrize(
    ("on_path", "arch", "chosen"),
    [
        (11050, "sm_90", "site-packages/nvidia/cu13"),
        (12040, "sm_100", "site-packages/nvidia/cu13"),
        (14000, "sm_90", "site-packages/nvidia/cu13"),  # newer than the driver need be
        (12040, "sm_90", ""),
        (14000, "sm_70", "toolchains/cuda"),
    ],
)
def test_of_several_nvccs_one_that_suits_the_gpu_is_taken(
    tmp_path, torch_build, on_path, arch, chosen
):
    torch_build(cuda="13.0")
    program(tmp_path / "bin/g++")
    versions = {"": on_path, "site-packages/nvidia/cu13": 13000, "toolchains/cuda": 11000}
    for root, version in versions.items():
        program(tmp_path / root / "bin/nvcc")
        header = program(tmp_path / root / "include/cuda_runtime_api.h")
        header.write_text(f"#define CUDART_VERSION  {version}\n")
    backend = get_backend("cuda")
    found = backend.find_compiler(backend.build_targets([arch])[0])
    assert found.command[0] == str(tmp_path / chosen / "bin/nvcc")
    assert all(str(tmp_path / root) in found.remedy for root in versions if root != chosen)


@pytest.mark.parametrize(
    ("typed", "words", "for_nvcc"),
    [
        ("", ["bin/g++"], "bin/g++"),
        (" ccache g++ -g ", ["bin/ccache", "g++", "-g"], "bin/g++"),
        ("~/my tools/c++", ["my tools/c++"], "my tools/c++"),
        ("'~/my tools/c++' -g", ["my tools/c++", "-g"], "my tools/c++"),
    ],
)
def test_cxx(monkeypatch, tmp_path, typed, words, for_nvcc):
    for name in ("bin/g++", "bin/ccache", "bin/nvcc", "my tools/c++"):
        program(tmp_path / name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CXX", typed)
    assert host.cxx() == [str(tmp_path / words[0]), *words[1:]]
    assert compiler("cuda").command[1:] == ("-ccbin", str(tmp_path / for_nvcc))


@pytest.mark.parametrize(
    ("name", "arch", "remedy"),
    [
        ("cuda", "sm_90", "nvcc was not found.*CUDA_HOME"),
        ("hip", "gfx90a", "no ROCm.*ROCM_PATH"),
        ("sycl", "pvc", "icpx was not found.*setvars.sh"),
        ("cuda-emulated", "sm_90", r"g\+\+ is not on PATH.*CXX"),
    ],
)
def test_no_compiler_at_all(tiny_backend, name, arch, remedy):
    backend = tiny_backend(name)
    with pytest.raises(BuildError, match=remedy) as error:
        backend.build([KernelSpec("tiny", "tiny.h", "1")], backend.build_targets([arch])[0])
    assert len(str(error.value).splitlines()) == 2


@pytest.mark.parametrize(
    ("cuda", "advice"),
    [
        ("13.2", "pip install 'nvidia-cuda-nvcc==13.2.*' 'nvidia-nvvm==13.2.*'"),
        ("12.8", "Install a CUDA 12.8 toolkit"),
    ],
)
def test_the_advice_for_nvcc_fits_the_torch(torch_build, cuda, advice):
    torch_build(cuda=cuda)
    with pytest.raises(BuildError, match=re.escape(advice)):
        compiler("cuda")


def test_the_nvcc_extra_is_that_advice(torch_build):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    command = f"`pip install {shlex.join(project['optional-dependencies']['nvcc'])}`"
    torch_build(cuda="13.0")
    with pytest.raises(BuildError, match=re.escape(command)):
        compiler("cuda")


def test_rocm_with_its_device_libraries_installed_apart(monkeypatch, tmp_path):
    for place in (HIP_HEADER, "bin/clang++"):
        program(tmp_path / "hip" / place)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "hip"))
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", str(tmp_path))
    assert compiler("hip").command[-1] == f"--hip-device-lib-path={tmp_path}"


def test_no_message_recommends_a_script_that_wheels_lack():
    for path in Path(settings.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        assert not [text for text in texts if re.search(r"tools/\w+\.sh", str(text))], path


def test_a_user_with_no_home_still_finds_the_compiler_on_path(monkeypatch, tmp_path):
    icpx = program(tmp_path / "bin/icpx")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv(settings.TOOLCHAINS)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert compiler("sycl").command == (str(icpx),)


def test_max_gpus_get_machine_code_only_where_there_is_an_ocloc(tmp_path):
    program(tmp_path / "bin/icpx")
    assert "-device pvc" not in compiler("sycl").command
    program(tmp_path / "bin/ocloc")
    assert "-device pvc" in compiler("sycl").command


@pytest.mark.parametrize(
    ("built_with", "runtime", "release"),
    [
        ("20250302", "venv/lib/libsycl.so.8", "2025.3"),
        ("", "venv/lib/libsycl.so.8", "2025.0"),
        ("", "oneapi/compiler/2024.1/lib/libsycl-preview.so.7", "2024.1"),
        ("", "elsewhere/libsycl.so.7", "libsycl.so.7"),
    ],
)
def test_icpx_must_be_of_the_release_of_torchs_runtime(
    monkeypatch, tmp_path, torch_build, built_with, runtime, release
):
    torch_build(xpu=built_with)
    (tmp_path / "venv/lib/python3.11/site-packages/intel_sycl_rt-2025.0.4.dist-info").mkdir(
        parents=True
    )
    monkeypatch.setattr(host, "loaded_library", lambda name: tmp_path / runtime)
    backend = get_backend("sycl")
    flags = backend.flags(backend.build_targets(["pvc"])[0])
    assert ("-fpreview-breaking-changes" in flags) == ("preview" in runtime)

    program(tmp_path / "bin/icpx", "Intel(R) oneAPI DPC++/C++ Compiler 2025.1.1")
    with pytest.raises(BuildError, match=rf"2025\.1\.1.*does not match.*which is {release}"):
        backend.check_compiler(compiler("sycl"))
    program(tmp_path / "bin/icpx", f"Intel(R) oneAPI DPC++/C++ Compiler {release}.0")
    program(tmp_path / "lib" / Path(runtime).name)
    backend.check_compiler(compiler("sycl"))


@pytest.mark.parametrize(
    ("name", "builds"),
    [
        ("cuda", [{"cuda": "12.8"}, {"cuda": "13.0"}]),
        ("hip", [{"hip": "6.3.42134"}, {"hip": "6.4.43482"}, {"hip": "7.0.51831"}]),
        ("sycl", [{"xpu": "20250101"}, {"xpu": "20250302"}]),
    ],
)
def test_torch_builds_that_share_a_cache_get_different_keys(
    torch_build, tiny_backend, name, builds
):
    backend = tiny_backend(name)
    (target,) = backend.build_targets([backend.arch_example])
    keys = set()
    for build in builds:
        torch_build(**build)
        keys.add(backend._recipe(target).key(Source("tiny", "")))
    assert len(keys) == len(builds)
