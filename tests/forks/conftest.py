import functools

import pytest
from forks.training import Fork

from megatron_kernels import settings

FORKS = "MEGATRON_KERNELS_FORKS"


@pytest.fixture(scope="session")
def fork(tmp_path_factory):
    """Gives a scratch copy of a fork, by the name of its owner."""

    @functools.cache
    def prepare(owner):
        folder = settings.path(FORKS)
        if folder is None or not (folder / owner).is_dir():
            pytest.skip(f"set {FORKS} to a folder with that fork's checkout in `{owner}`")
        return Fork(folder / owner, tmp_path_factory.mktemp(owner))

    return prepare
