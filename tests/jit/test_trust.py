"""The cache holds code that gets loaded, so who can write to it matters."""

import os
import stat

import pytest

STRANGER = 54321


def everything(folder):
    return [path.stat() for path in folder.rglob("*")]


def test_a_new_cache_is_private_whatever_the_umask(cluster):
    cluster.cache = cluster.folder / "new/parents/cache"
    assert cluster.start("os.umask(0); print(answer())").output() == "42"
    assert stat.S_IMODE(cluster.cache.stat().st_mode) == 0o700
    assert {status.st_mode & 0o077 for status in everything(cluster.cache)} == {0}
    assert not any(status.st_mode & 0o022 for status in everything(cluster.folder / "new"))


def test_the_default_is_in_the_home_folder_and_never_a_temporary_one(cluster):
    cluster.start(HOME=cluster.folder, MEGATRON_KERNELS_CACHE=None).output()
    assert list(cluster.folder.glob(".cache/megatron_kernels/kernels/host/a-*/*.so"))
    assert not list(cluster.temporary.iterdir())
    homeless = "import pwd; pwd.getpwuid = {}.__getitem__; answer()"
    error = cluster.start(homeless, MEGATRON_KERNELS_CACHE=None).error()
    assert "set MEGATRON_KERNELS_CACHE" in error


@pytest.mark.parametrize(
    ("place", "mode"),
    [("cache", 0o777), ("cache", 0o1777), (".", 0o777), ("cache/kernels/host", 0o707)],
)
def test_a_cache_that_any_user_can_write_to_is_refused(cluster, place, mode):
    cluster.start().output()
    folder = cluster.folder / place
    folder.chmod(mode)
    assert f"any user can write to {folder}. Run `chmod" in cluster.start().error()
    folder.chmod(mode & ~stat.S_IWOTH)
    assert cluster.start().output() == "42"


def test_a_link_does_not_hide_an_open_folder(cluster):
    cluster.temporary.chmod(0o1777)
    cluster.cache.symlink_to(cluster.temporary)
    assert f"any user can write to {cluster.temporary}" in cluster.start().error()


def test_a_private_folder_under_a_sticky_one_is_fine(cluster):
    cluster.folder.chmod(0o1777)
    assert cluster.start().output() == "42"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a folder for another user")
@pytest.mark.parametrize("cache", ["squatted", "squatted/below"])
def test_a_name_that_a_stranger_took_first_is_refused(cluster, cache):
    squatted = cluster.folder / "squatted"
    squatted.mkdir(0o755)
    os.chown(squatted, STRANGER, STRANGER)
    cluster.cache = cluster.folder / cache
    cluster.folder.chmod(0o1777)
    assert f"another user made {squatted}" in cluster.start().error()
    # Where strangers cannot create it, it is a volume that someone mounted or gave us on purpose.
    cluster.folder.chmod(0o755)
    assert cluster.start().output() == "42"


def test_a_colleagues_private_cache_is_not_taken_for_an_empty_one(cluster):
    cluster.start().output()
    cluster.cache.chmod(0)
    # Root passes every permission check unless it gives up that power.
    drop = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    error = cluster.start(launcher=drop if os.geteuid() == 0 else []).error()
    cluster.cache.chmod(0o700)
    assert "private to another user" in error


@pytest.mark.parametrize("mode", [0o2770, 0o770])
def test_a_groups_cache_stays_the_groups_whatever_the_umask(cluster, mode):
    groups = [STRANGER] if os.geteuid() == 0 else os.getgroups()
    project = next((group for group in groups if group != os.getegid()), os.getegid())
    cluster.cache.mkdir()
    os.chown(cluster.cache, -1, project)
    cluster.cache.chmod(mode)
    assert cluster.start("os.umask(0o077); print(answer())").output() == "42"
    made = everything(cluster.cache)
    assert {status.st_gid for status in made} == {project}
    assert {stat.S_IMODE(status.st_mode) for status in made} == {mode, 0o660}
