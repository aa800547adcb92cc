"""`megatron-kernels info` reports whatever state the machine is in, a broken one included."""

import json
from types import SimpleNamespace

import pytest
import torch

from megatron_kernels import backends
from megatron_kernels.cli.main import main


@pytest.fixture(autouse=True)
def no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MEGATRON_KERNELS_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 0)
    monkeypatch.setattr(backends, "_chosen", {})
    monkeypatch.setattr(backends, "_override", None)


@pytest.fixture
def info(capsys):
    def run(status=0):
        assert main(["info"]) == status
        text = capsys.readouterr().out
        assert main(["info", "--json"]) == status
        return text, json.loads(capsys.readouterr().out)

    return run


def test_with_no_gpu(info, tmp_path):
    text, report = info()
    assert [(item["device"], item["backend"]) for item in report["devices"]] == [("cpu", "torch")]
    assert "No GPU" in text
    tools = {tool["name"]: tool for tool in report["toolchains"]}
    assert list(tools) == ["cuda", "hip", "sycl", "emulator", "ninja"]
    assert f"{tools['emulator']['path']} ({tools['emulator']['version']})" in text
    assert tools["ninja"]["version"].startswith("1.")
    folder = tmp_path / "cache"
    assert f"Cache: {folder} (writable), 0 libraries, 0 tuning files" in text
    assert not folder.exists()


def test_on_a_lumi_node_with_no_compiler(info, monkeypatch):
    gpu = SimpleNamespace(name="AMD Instinct MI250X", gcnArchName="gfx90a:sramecc+:xnack-")
    monkeypatch.setattr(torch.version, "hip", "6.3.42134")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(backends.get_backend("hip"), "_targets", {})
    monkeypatch.setenv("ROCM_HOME", "/nonexistent")
    text, report = info()
    assert report["devices"][1] == {
        "device": "cuda:1",
        "name": gpu.name,
        "backend": "hip",
        "arch": "gfx90a",
        "lanes": 64,
        "why": "a cuda device, on a ROCm build of torch",
    }
    assert "built for ROCm 6.3.42134" in text
    assert "Set ROCM_PATH" in text
    assert "ROCM_HOME=/nonexistent" in text


def test_a_backend_that_was_asked_for(info, monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_BACKEND", "HIP-emulated")
    (device,) = info()[1]["devices"]
    assert (device["backend"], device["lanes"]) == ("hip-emulated", 64)
    assert device["why"] == "MEGATRON_KERNELS_BACKEND asks for it"


def test_every_problem_is_listed_beside_the_rest_of_the_report(info, monkeypatch, tmp_path):
    monkeypatch.setenv("MEGATRON_KERNELS_BACKEND", "rocm")
    monkeypatch.setenv("MEGATRON_KERNELS_SUB_GROUP", "8")
    monkeypatch.setenv("MEGATRON_KERNELS_TIMEOUT", "long")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    text, report = info(status=1)
    assert len(report["problems"]) == text.count("Problem: ") == 4
    assert "any user can write" in text
    assert "Toolchains:" in text
