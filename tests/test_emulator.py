"""The emulator stands in for GPUs, so it must catch the faults that they would show."""

import shutil

import pytest
import torch
from op_checks import BF16, case

import megatron_kernels as mk
from megatron_kernels import backends
from megatron_kernels.checks import accuracy


def passes_with(name, header, right, wrong, tmp_path, monkeypatch):
    csrc = shutil.copytree(backends.CSRC, tmp_path / "csrc")
    text = (csrc / header).read_text()
    assert text.count(right) == 1
    (csrc / header).write_text(text.replace(right, wrong))
    monkeypatch.setitem(backends._BACKENDS, name, type(backends.get_backend(name))(csrc))
    monkeypatch.setattr(backends, "_chosen", {})
    with mk.use_backend(name):
        findings = accuracy.check(case("layer_norm", (2, 2, 9, 4096), BF16), torch.device("cpu"))
    return all(finding.passed for finding in findings)


@pytest.mark.parametrize(("name", "passes"), [("cuda-emulated", True), ("hip-emulated", False)])
def test_a_reduction_fixed_at_32_lanes(name, passes, tmp_path, monkeypatch):
    change = ("common/group.h", "(warps > 0 ? lanes :", "(warps > 0 ? 32 :")
    assert passes_with(name, *change, tmp_path, monkeypatch) == passes


@pytest.mark.parametrize("removed", ["barrier();", "buffer_ ^= 1;"])
def test_a_race_in_shared_memory(removed, tmp_path, monkeypatch):
    assert not passes_with("cuda-emulated", "common/group.h", removed, "", tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["cuda-emulated", "hip-emulated"])
def test_the_portable_fibers(name, tmp_path, monkeypatch):
    change = ("emulator/fiber.h", "#pragma once", "#pragma once\n#define MK_PORTABLE_FIBERS")
    assert passes_with(name, *change, tmp_path, monkeypatch)
