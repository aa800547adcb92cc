"""What one user's shell, or one debug build, can leave in a cache that others share: nothing."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from toolchains import require

from megatron_kernels import settings
from megatron_kernels.backends import KernelSpec
from megatron_kernels.errors import BuildError, SettingError
from megatron_kernels.jit import files

TINY = KernelSpec("tiny", "tiny.h", "100")
ARCHS = {"cuda": "sm_90", "hip": "gfx90a", "sycl": "spir64", "cuda-emulated": "sm_90"}


@pytest.fixture
def build(tiny_backend):
    def build(name):
        backend = tiny_backend(name)
        return backend.build([TINY], backend.build_targets([ARCHS[name]])[0])[0]

    return build


@pytest.fixture
def telling_compilers(tmp_path, monkeypatch):
    """Each vendor's compiler, mocked: its "library" is the environment that it was given."""
    for place in ("bin/nvcc", "bin/clang++", "bin/icpx", "bin/g++", "include/hip/hip_runtime.h"):
        path = tmp_path / "mock" / place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('#!/bin/sh\nfor last; do case $last in *.tmp) env > "$last";; esac; done\n')
        path.chmod(0o755)
    for setting in ("CUDA_HOME", "ROCM_PATH"):
        monkeypatch.setenv(setting, str(tmp_path / "mock"))
    monkeypatch.setenv("PATH", str(tmp_path / "mock/bin"), prepend=":")


@pytest.mark.parametrize(
    ("name", "variable", "value"),
    [
        ("cuda", "NVCC_APPEND_FLAGS", "-G"),
        ("cuda", "NVCC_PREPEND_FLAGS", "--use_fast_math"),
        ("hip", "CCC_OVERRIDE_OPTIONS", "O0"),
        ("sycl", "CCC_OVERRIDE_OPTIONS", "O0"),
        ("sycl", "ICPXCFG", "debug.cfg"),
        ("sycl", "__INTEL_PRE_CFLAGS", "-g"),
        ("sycl", "__INTEL_POST_CFLAGS", "-O0"),
        ("cuda-emulated", "CXX", "g++ -ffast-math"),
    ],
)
def test_options_reach_only_those_who_set_them(
    telling_compilers, build, monkeypatch, name, variable, value
):
    monkeypatch.setenv(variable, value)
    assert f"{variable}={value}\n".encode() in build(name).read_bytes()
    monkeypatch.delenv(variable)
    with monkeypatch.context() as job:
        job.setenv(settings.NO_JIT, "1")  # a job that cannot compile takes any compiler's library
        with pytest.raises(BuildError, match="other compiler options"):
            build(name)
    assert f"\n{variable}=".encode() not in build(name).read_bytes()


@pytest.mark.parametrize("name", ARCHS)
def test_the_other_variables_do_not_reach_the_compiler(telling_compilers, build, monkeypatch, name):
    hidden = ["CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"]
    hidden += ["LD_RUN_PATH", "PTXAS_FLAGS", "INCLUDES", "IGC_OptDisable"]
    hidden += ["CCC_OVERRIDE_OPTIONS" if "cuda" in name else "NVCC_APPEND_FLAGS"]
    for variable in [*hidden, "PE_ENV"]:
        monkeypatch.setenv(variable, "marked")
    library = build(name)
    assert re.findall(rb"(\w+)=marked", library.read_bytes()) == [b"PE_ENV"]
    for variable in hidden:
        monkeypatch.delenv(variable)
    assert build(name) == library


@pytest.fixture
def debug(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.DEBUG, "1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files._debug_folder.cache_clear()
    yield
    files._debug_folder.cache_clear()


@pytest.mark.parametrize(
    ("name", "toolchain"),
    [
        ("cuda-emulated", None),
        pytest.param("cuda", "nvcc", marks=pytest.mark.toolchain),
        pytest.param("hip", "hip", marks=pytest.mark.toolchain),
    ],
)
def test_a_debug_build_has_line_information_and_stays_out_of_the_cache(
    debug, build, capsys, name, toolchain
):
    if toolchain:
        require(toolchain)
    library = build(name)
    assert b".debug_line" in library.read_bytes()
    assert not settings.cache_folder().exists()
    folder = Path(re.search("^cd (.*)", capsys.readouterr().err, re.MULTILINE)[1])
    assert (folder / "csrc/tiny.h").exists()


def test_the_commands_of_a_debug_build_can_be_pasted(debug, build, capsys, awkward, monkeypatch):
    (awkward / "g++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv("CXX", str(awkward / "g++"))
    build("cuda-emulated")
    commands = capsys.readouterr().err.partition("\n")[2]
    assert commands.rstrip().endswith("# tiny")
    (product,) = files.library_root().glob("sources-*/0.so")
    product.unlink()
    subprocess.run(["sh", "-ec", commands], check=True, timeout=120)
    assert product.exists()


def test_debugging_with_no_compiling_is_refused(debug, build, monkeypatch):
    monkeypatch.setenv(settings.NO_JIT, "1")
    with pytest.raises(SettingError, match="unset one"):
        build("cuda-emulated")
