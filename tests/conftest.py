"""Runs a test that takes `device` on each backend, and checks that its kernels did the work."""

import compileall
import gc
import os
from pathlib import Path

import pytest
import toolchains
import torch

from megatron_kernels import backends, settings
from megatron_kernels.ops import launch_counts
from megatron_kernels.runtime import kernel

# All tests and workers share their builds, and leave the user's cache and tuning alone.
os.environ[settings.CACHE] = str(Path(__file__).resolve().parents[1] / "build" / "test-cache")

BACKENDS = {
    "torch": [],
    "cuda-emulated": [],
    "hip-emulated": [],
    "sycl-cpu": [pytest.mark.toolchain],
    "gpu": [pytest.mark.gpu],
}


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="run only the op tests, on this backend",
    )
    parser.addoption(
        "--toolchains",
        action="store_true",
        help="also run the tests that need what tools/install_toolchains.sh installs",
    )
    parser.addoption(
        "--sweeps",
        action="store_true",
        help="also run the long sweeps: every op on every backend, every schedule, every fault",
    )
    parser.addoption("--fuzz-seeds", type=int, default=4, help="of 100 calls each")


def pytest_configure(config):
    torch.set_num_threads(1)
    # Under PYTHONDONTWRITEBYTECODE, which many containers set, each subprocess would compile us.
    compileall.compile_dir(config.rootpath / "megatron_kernels", quiet=2)


def _backend(test, name):
    """The vendors share their algorithms, so most tests need only one, and sweep the others."""
    marker = test.get_closest_marker("also_on")
    is_swept = name in ("hip-emulated", "sycl-cpu") and name not in (marker.args if marker else ())
    return pytest.param(name, marks=BACKENDS[name] + [pytest.mark.sweep] * is_swept)


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames and "ops" in metafunc.definition.path.parts[-2:]:
        only = metafunc.definition.get_closest_marker("backends")
        names = only.args if only else BACKENDS
        metafunc.parametrize("backend", [_backend(metafunc.definition, name) for name in names])
    if "fuzz_seed" in metafunc.fixturenames:
        metafunc.parametrize("fuzz_seed", range(metafunc.config.getoption("--fuzz-seeds")))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would scan all of torch and all the tests
    gc.set_threshold(50_000)


def pytest_collection_modifyitems(config, items):
    gpus = max(torch.cuda.device_count(), torch.xpu.device_count())
    if wanted := config.getoption("--backend"):
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec") and item.callspec.params.get("backend") in wanted
        ]
    for item in items:
        for marker, flag in (("toolchain", "--toolchains"), ("sweep", "--sweeps")):
            if item.get_closest_marker(marker) and not config.getoption(flag):
                item.add_marker(pytest.mark.skip(reason=f"pass {flag}"))
        for marker, needed, reason in (("gpu", 1, "a GPU"), ("multi_gpu", 2, "two GPUs")):
            if item.get_closest_marker(marker) and gpus < needed:
                item.add_marker(pytest.mark.skip(reason=f"needs {reason}"))


@pytest.fixture(scope="session", autouse=True)
def private_torch_builds(tmp_path_factory):
    """torch's own build folders outlive a run, and with them the locks of a killed one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("torch-extensions")))
        yield


@pytest.fixture
def device(backend):
    if backend == "sycl-cpu":
        toolchains.require("sycl")
    place = backends.default_device() if backend == "gpu" else torch.device("cpu")
    torch.manual_seed(0)
    launch_counts.clear()
    with backends.use_backend("auto" if backend == "gpu" else backend):
        chosen = backends.backend_for(place)
        yield place
    assert {name for name, _ in launch_counts} == ({chosen.name} if backend != "torch" else set())


@pytest.fixture
def fresh_instances():
    """For a test that changes which library a problem gets."""
    kernel.forget_instances()
    yield kernel.forget_instances
    kernel.forget_instances()
