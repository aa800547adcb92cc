"""The backend, target and stream that each build of torch gets. The GPUs are stand-ins."""

import ctypes
import threading
from types import SimpleNamespace

import pytest
import torch

from megatron_kernels import torch_private
from megatron_kernels.backends import (
    BACKEND_NAMES,
    backend_for,
    default_device,
    explain_choice,
    get_backend,
    use_backend,
)
from megatron_kernels.errors import BuildError, SettingError

H100 = {"name": "NVIDIA H100", "major": 9, "minor": 0}
A100 = {"name": "NVIDIA A100", "major": 8, "minor": 0}
# ROCm's torch reports a compute capability too, and the MI250X's is the H100's.
MI250X = {"name": "MI250X", "major": 9, "minor": 0, "gcnArchName": "gfx90a:sramecc+:xnack-"}
RADEON = {"name": "Radeon RX 7900", "major": 11, "minor": 0, "gcnArchName": "gfx1100"}
MAX = {"name": "Intel(R) Data Center GPU Max 1550"}
ARC = {"name": "Intel(R) Arc(TM) B580 Graphics"}


@pytest.mark.parametrize(
    ("build", "gpu", "expected", "why"),
    [
        ({"cuda": "12.8"}, H100, ("cuda:0", "cuda", "sm_90", 32), "CUDA build"),
        ({"hip": "5.7.31921-d1770ee1b"}, MI250X, ("cuda:0", "hip", "gfx90a", 64), "ROCm build"),
        ({"hip": "7.0.51831"}, RADEON, ("cuda:0", "hip", "gfx1100", 32), "ROCm build"),
        ({"xpu": "20250302"}, MAX, ("xpu:0", "sycl", "pvc", 16), "xpu device"),
        ({"xpu": ""}, ARC, ("xpu:0", "sycl", "spir64", 16), "xpu device"),
    ],
)
def test_auto_follows_the_build_of_torch(torch_build, tiny_backend, build, gpu, expected, why):
    torch_build(**build, gpus=[gpu])
    device = default_device()
    name = backend_for(device).name
    target = tiny_backend(name).target(device)
    assert (str(device), name, target.arch, target.lanes) == expected
    assert why in explain_choice(device)
    assert [other for other in ("cuda", "hip", "sycl") if get_backend(other).devices()] == [name]
    assert backend_for(torch.empty(1)).name == "torch"


def test_cpu_torch_and_other_devices_get_the_formulas(torch_build):
    torch_build()
    assert default_device() == torch.device("cpu")
    assert {backend_for(device).name for device in ("cpu", "meta", "mps")} == {"torch"}


def test_each_gpu_of_a_mixed_node_has_its_own_target(torch_build, tiny_backend):
    torch_build(cuda="12.8", gpus=[A100, H100, H100])
    backend = tiny_backend("cuda")
    assert [backend.target(gpu).arch for gpu in backend.devices()] == ["sm_80", "sm_90", "sm_90"]
    assert [target.arch for target in backend.build_targets()] == ["sm_80", "sm_90"]


def test_the_arch_list_steers_build_but_never_a_launch(torch_build, tiny_backend, monkeypatch):
    torch_build(hip="6.3.42134", gpus=[MI250X])
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx942;gfx1100")
    backend = tiny_backend("hip")
    assert [target.arch for target in backend.build_targets()] == ["gfx942", "gfx1100"]
    assert backend.target(torch.device("cuda:0")).arch == "gfx90a"


@pytest.mark.parametrize(
    ("setting", "on_cpu", "on_gpu"),
    [
        (" Torch ", "torch", "torch"),
        ("HIP_emulated", "hip-emulated", "cuda"),
        ("sycl-cpu", "sycl-cpu", "cuda"),
        ("", "torch", "cuda"),
    ],
)
def test_the_setting_chooses(torch_build, monkeypatch, setting, on_cpu, on_gpu):
    torch_build(cuda="12.8")
    monkeypatch.setenv("MEGATRON_KERNELS_BACKEND", setting)
    assert (backend_for("cpu").name, backend_for("cuda:0").name) == (on_cpu, on_gpu)


@pytest.mark.parametrize(("name", "device"), [("hip", "cuda"), ("sycl", "cuda"), ("cuda", "cpu")])
def test_a_gpu_backend_refuses_another_device(torch_build, name, device):
    torch_build(cuda="12.8")
    with use_backend(name), pytest.raises(SettingError, match="MEGATRON_KERNELS_BACKEND to auto"):
        backend_for(device)


def test_an_unknown_backend_gets_the_list(monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_BACKEND", "rocm")
    with pytest.raises(SettingError, match=f"'rocm'.*auto, {', '.join(BACKEND_NAMES)}"):
        backend_for("cpu")


def test_use_backend_reaches_the_backward_thread_and_ends():
    seen = []
    with use_backend("cuda-emulated"):
        thread = threading.Thread(target=lambda: seen.append(backend_for("cpu").name))
        thread.start()
        thread.join()
    assert (seen, backend_for("cpu").name) == (["cuda-emulated"], "torch")


@pytest.mark.parametrize("name", ["cuda", "hip"])
def test_launches_use_the_stream_of_the_tensors_device(monkeypatch, name):
    monkeypatch.setattr(torch_private, "cuda_raw_stream", lambda i: 100 + i)
    monkeypatch.setattr(torch_private, "cuda_device_index", lambda: 0)
    backend = get_backend(name)
    assert backend.stream(torch.device("cuda:3")) == 103
    assert backend.device_guard(torch.device("cuda:0")) is None
    assert backend.device_guard(torch.device("cuda:3")).idx == 3


def test_native_xpu_gives_its_current_queue(monkeypatch):
    monkeypatch.setattr(torch_private, "xpu_raw_stream", lambda i: 100 + i)
    assert get_backend("sycl").stream(torch.device("xpu:2")) == 102


@pytest.mark.parametrize("in_capsule", [False, True])
def test_intels_extension_gives_its_current_queue(monkeypatch, in_capsule):
    name = b"torch.xpu.Stream.sycl_queue"
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    address = 0x7F12_3456_7890
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(address, name, None)
    stream = SimpleNamespace(sycl_queue=capsule if in_capsule else address)
    monkeypatch.setattr(torch_private, "xpu_raw_stream", None)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device: stream)
    assert get_backend("sycl").stream(torch.device("xpu:0")) == address


@pytest.mark.parametrize(("name", "remedy"), [("hip", "hip-emulated"), ("sycl", "sycl-cpu")])
def test_a_torch_with_no_vendor_runtime_loads_nothing(monkeypatch, name, remedy):
    monkeypatch.setattr("megatron_kernels.backends.host.loaded_library", lambda name: None)
    with pytest.raises(BuildError, match=remedy):
        get_backend(name).prepare_runtime()


def test_a_runtimes_message_gains_its_remedy():
    explain = get_backend("cuda").explain_launch_error
    assert "nvidia-smi" in explain("CUDA driver version is insufficient for CUDA runtime version")
    assert explain("out of memory") == "out of memory"
