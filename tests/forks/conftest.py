import functools

import pytest
import toolchains
from forks.megatron_lm import MegatronLM
from forks.mocking import mock_fork
from forks.training import Fork

from megatron_kernels import settings

FORKS = "MEGATRON_KERNELS_FORKS"


def checkout(name):
    """Returns the folder of a fork's checkout, or skips the test."""
    folder = settings.path(FORKS)
    if folder is None or not (folder / name).is_dir():
        pytest.skip(f"set {FORKS} to a folder with that fork's checkout in `{name}`")
    return folder / name


@pytest.fixture(scope="session")
def fork(tmp_path_factory, pytestconfig):
    """Gives a scratch copy of a fork, by the name of its owner.

    The copy stays in pytest's cache, with its data and its built helper; --cache-clear drops it.
    """

    @functools.cache
    def prepare(owner):
        source = checkout(owner)
        worker = getattr(pytestconfig, "workerinput", {}).get("workerid", "")
        copy = pytestconfig.cache.mkdir(f"forks{worker}") / owner
        return Fork(source, copy, tmp_path_factory.mktemp(owner))

    return prepare


@pytest.fixture(scope="session")
def lm(tmp_path_factory):
    @functools.cache
    def prepare(name):
        source = toolchains.require("core") if name == "package" else checkout(name)
        scratch = tmp_path_factory.mktemp("lm")
        return MegatronLM(source, scratch / "copy", scratch)

    return prepare


@pytest.fixture
def mock(tmp_path, monkeypatch):
    with mock_fork(tmp_path, monkeypatch) as fork:
        yield fork
