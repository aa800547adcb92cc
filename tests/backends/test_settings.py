"""Settings work as people type them, and a wrong one gets the valid values."""

import os
import re
from pathlib import Path

import pytest

from megatron_kernels import settings
from megatron_kernels.backends import get_backend
from megatron_kernels.errors import SettingError


@pytest.mark.parametrize(
    ("name", "typed", "archs"),
    [
        ("cuda", "8.0;9.0", "sm_80 sm_90"),
        ("cuda", " 8.0+PTX, 9.0a  12.0 ", "sm_80 sm_90 sm_120"),
        ("cuda", '"SM_90;compute_90;90"', "sm_90"),
        ("cuda", "Ampere;10.0f;", "sm_80 sm_86 sm_100"),
        ("hip", "gfx90a:xnack-;GFX90A:sramecc+:xnack+", "gfx90a"),
        ("hip", "gfx942, gfx1100", "gfx942 gfx1100"),
        ("sycl", "PVC,bmg dg2,lnl-m", "pvc spir64"),
    ],
)
def test_architectures(monkeypatch, name, typed, archs):
    backend = get_backend(name)
    from_option = backend.build_targets([typed])
    monkeypatch.setenv(backend.arch_setting, typed)
    assert backend.build_targets() == from_option
    assert [target.arch for target in from_option] == archs.split()


@pytest.mark.parametrize(
    ("name", "typed", "valid"),
    [
        ("cuda", "gfx90a", "sm_90"),
        ("cuda", "9", "9.0"),
        ("hip", "mi250", "gfx90a"),
        ("hip", "gfx90a$(id)", "gfx90a"),
        ("sycl", "../pvc", "pvc"),
        ("sycl-cpu", "pvc", "only for cpu"),
        ("hip-emulated", "gfx942", "only gfx90a"),
    ],
)
def test_an_unknown_architecture_gets_the_valid_ones(name, typed, valid):
    with pytest.raises(SettingError, match=f"{re.escape(repr(typed))}.*{valid}"):
        get_backend(name).build_targets([typed])


def test_a_login_node_is_told_to_name_the_architecture(torch_build):
    torch_build(hip="6.3.42134")
    with pytest.raises(SettingError, match="--arch gfx90a, or set PYTORCH_ROCM_ARCH"):
        get_backend("hip").build_targets()


@pytest.mark.parametrize(
    ("typed", "value"), [("1", True), (" Yes ", True), ("ON", True), ("False", False), ("", False)]
)
def test_switches(monkeypatch, typed, value):
    monkeypatch.setenv(settings.NO_JIT, typed)
    assert settings.flag(settings.NO_JIT) is value


@pytest.mark.parametrize(
    ("name", "typed", "valid"),
    [
        (settings.NO_JIT, "maybe", "true, yes"),
        (settings.SUB_GROUP, "8", "16, 32"),
        (settings.TIMEOUT, "5m", "whole number"),
        ("MAX_JOBS", "0", "1 or more"),
    ],
)
def test_a_wrong_value_is_named_with_the_valid_ones(monkeypatch, name, typed, valid):
    assert settings.problems() == []
    monkeypatch.setenv(name, typed)
    (problem,) = settings.problems()
    assert re.match(f"{name} is '{typed}'.*{valid}", problem)


@pytest.mark.parametrize(
    ("name", "typed", "folder"),
    [
        (settings.CACHE, " ~/my cache/ ", "/home/me/my cache"),
        (settings.CACHE, "relative", "{cwd}/relative"),
        (settings.CACHE, "", "/home/me/.cache/megatron_kernels"),
        ("XDG_CACHE_HOME", "/scratch", "/scratch/megatron_kernels"),
        ("XDG_CACHE_HOME", "relative", "/home/me/.cache/megatron_kernels"),
    ],
)
def test_the_cache_folder(monkeypatch, name, typed, folder):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.delenv(settings.CACHE)
    monkeypatch.setenv(name, typed)
    assert settings.cache_folder() == Path(folder.format(cwd=os.getcwd()))


def test_every_setting_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    assert [name for name in settings.NAMES if f"`{name}`" not in manual] == []
