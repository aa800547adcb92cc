"""The install script's own logic, with a stand-in for conda. CI runs it for real."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/install_toolchains.sh"


@pytest.fixture
def install(tmp_path, awkward):
    conda = tmp_path / "micromamba"
    conda.write_text('#!/bin/sh\necho "$5" >> "${0%/*}/calls"\nmkdir -p "$5"\nexit $STATUS\n')
    conda.chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(awkward),
        "MEGATRON_KERNELS_TOOLCHAINS": " ~/tools ",
    }

    def run(component, status=0):
        env = {**environment, "STATUS": str(status)}
        return subprocess.run([SCRIPT, component], env=env, cwd=tmp_path, capture_output=True)

    return run


def test_a_failed_install_is_run_again_and_a_finished_one_is_not(install, tmp_path, awkward):
    assert install("mpich", status=1).returncode == 1
    assert install("mpich").returncode == 0
    assert b"mpich is up to date" in install("mpich").stderr
    assert (tmp_path / "calls").read_text().splitlines() == [str(awkward / "tools/mpich")] * 2
    (awkward / "tools/mpich").rmdir()
    assert b"installing mpich" in install("mpich").stderr


def test_an_unknown_component_gets_the_list(install, awkward):
    result = install("rocm")
    assert result.returncode == 1
    assert b"choose from nvcc hip hip7 sycl ocloc mpich" in result.stderr
    assert not (awkward / "tools").exists()
