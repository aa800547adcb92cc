"""Finds the toolchains that tests need. A missing one is a skip on a laptop and a failure in CI."""

import os
from pathlib import Path

import pytest

from megatron_kernels import settings
from megatron_kernels.backends import get_backend, host
from megatron_kernels.errors import BuildError

_COMPILERS = {"nvcc": ("cuda", "sm_90"), "hip": ("hip", "gfx90a"), "sycl": ("sycl-cpu", "cpu")}
_PACKAGES = {"core": "megatron", "te": "transformer_engine", "apex": "apex"}
_PROGRAMS = {"mpich": "mpich/bin/mpiexec", "ocloc": "ocloc/bin/ocloc"}


def require(name: str) -> Path:
    """Returns the main program of a component of tools/install_toolchains.sh, or its folder."""
    if program := _find(name):
        return program
    message = f"{name} is not installed: run `tools/install_toolchains.sh {name}`"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def _find(name: str) -> Path | None:
    if name in _PACKAGES:
        folder = settings.toolchains_folder() / name
        return folder if (folder / _PACKAGES[name]).is_dir() else None
    if name in _PROGRAMS:
        return host.first_program([settings.toolchains_folder() / _PROGRAMS[name]])
    backend_name, arch = _COMPILERS[name]
    backend = get_backend(backend_name)
    try:
        return Path(backend.compile_command(backend.build_targets([arch])[0])[0])
    except BuildError:
        return None
