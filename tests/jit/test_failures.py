"""Builds that are killed, that fail or hang, and caches that are full or damaged."""

import os
import shutil
import signal
from pathlib import Path

import pytest

DIE = "lambda *_, **__: os.kill(os.getpid(), 9)"
KILL_POINTS = {
    "making folders": f"os.chmod = {DIE}",
    "holding the lock": f"import tempfile; tempfile.mkdtemp = {DIE}",
    "starting ninja": f"import subprocess; subprocess.Popen = {DIE}",
    "half written": f"os.fsync = lambda file: (os.ftruncate(file, 4096), ({DIE})())",
    "about to publish": f"os.link = {DIE}",
    "just published": f"Path.unlink = {DIE}",
}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("point", KILL_POINTS)
def test_the_start_after_a_kill_needs_no_help(cluster, point):
    killed = cluster.start(f"{KILL_POINTS[point]}\nanswer()")
    assert killed.process.wait() == -signal.SIGKILL
    assert len(cluster.libraries()) == (point == "just published")
    again = cluster.start()
    assert again.output() == "42"
    assert "waiting" not in again.said


def test_a_kill_while_compiling_leaves_no_library(cluster):
    cluster.gate.touch()
    killed = cluster.start()
    cluster.wait_until(cluster.compilations)
    killed.kill()
    cluster.gate.unlink()
    cluster.wait_until(lambda: not is_running(cluster.compilations()[0]))
    assert not cluster.libraries()
    assert cluster.start().output() == "42"


def test_ctrl_c_stops_the_compiler_and_cleans_up(cluster):
    cluster.gate.touch()
    rank = cluster.start("import signal; signal.signal(2, signal.default_int_handler); answer()")
    cluster.wait_until(cluster.compilations)
    rank.process.send_signal(signal.SIGINT)
    assert rank.process.wait() == -signal.SIGINT
    cluster.wait_until(lambda: not is_running(cluster.compilations()[0]))
    assert not list(cluster.temporary.iterdir())


def test_a_compiler_that_hangs_is_stopped(cluster):
    cluster.gate.touch()
    error = cluster.start(MEGATRON_KERNELS_TIMEOUT=1).error()
    assert "finished nothing for host in 1 s" in error
    assert "MEGATRON_KERNELS_TIMEOUT" in error
    cluster.wait_until(lambda: not any(map(is_running, cluster.compilations())))


def test_every_rank_shows_the_compilers_error_and_can_retry(cluster):
    broken = cluster.folder / "broken"
    broken.touch()
    cluster.compiler("cxx", 'test -e "${0%/*}/broken" && set -- "$@" -include absent.h')
    code = """
import time
try:
    answer()
except BuildError as error:
    print(error, file=sys.stderr, flush=True)
while os.path.exists("broken"):
    time.sleep(0.05)
print(answer())"""
    ranks = [cluster.start(code) for _ in range(4)]
    cluster.wait_until(lambda: all("Set CXX to another one." in rank.said for rank in ranks))
    for rank in ranks:
        assert f"{cluster.cxx} (g++ " in rank.said
        assert "could not compile a for host" in rank.said
        assert "absent.h" in rank.said
    broken.unlink()
    assert [rank.output() for rank in ranks] == ["42"] * 4


def test_a_failure_is_short_and_keeps_what_was_built(cluster):
    (cluster.headers / "bad.h").write_text("".join(f"int x{n} = y{n};\n" for n in range(100)))
    error = cluster.start("jit.build(recipe(), [source('a'), source('bad')])").error()
    assert "could not compile bad" in error
    assert "'y0' was not declared" in error
    assert len(error.splitlines()) < 20
    assert cluster.start(CXX="none").output() == "42"


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("kill -9 $$", "exit status 137"),
        ("exit 0", "exit status 1"),
        (r"printf 'error: \377\376\n'; exit 3", "exit status 3"),
    ],
    ids=["out of memory", "no output", "not UTF-8"],
)
def test_a_compiler_that_ends_oddly_is_an_error(cluster, body, shown):
    assert shown in cluster.start(CXX=cluster.compiler("odd", body)).error()
    assert not cluster.libraries()


def test_a_full_cache_names_the_setting_and_recovers(cluster):
    cluster.cache.mkdir()
    launcher = cluster.mounted(
        "mount -t tmpfs -o size=64k,mode=700 none cache; head -c 60k /dev/zero > cache/ballast"
    )
    code = """
try:
    answer()
except BuildError as error:
    print(error)
print([path.name for path in Path("cache").glob("*/*/*/*")])
os.remove("cache/ballast")
print(answer())"""
    error, left, answer = cluster.start(code, launcher).output().splitlines()
    assert "No space left on device" in error
    assert "MEGATRON_KERNELS_CACHE" in error
    assert (left, answer) == ("['lock']", "42")


@pytest.mark.parametrize("size", ["8k", "32k"])
def test_a_full_temporary_folder_names_the_setting(cluster, size):
    launcher = cluster.mounted(f"mount -t tmpfs -o size={size} none tmp")
    assert "set TMPDIR" in cluster.start(launcher=launcher).error()
    assert not cluster.libraries()


def flip_a_bit(library, other):
    data = bytearray(library.read_bytes())
    data[len(data) // 2] ^= 1
    library.write_bytes(data)


DAMAGE = {
    "truncated": lambda library, other: os.truncate(library, library.stat().st_size // 2),
    "empty": lambda library, other: library.write_bytes(b""),
    "flipped bit": flip_a_bit,
    "another kernel": lambda library, other: shutil.copy(other, library),
    "named pipe": lambda library, other: (library.unlink(), os.mkfifo(library)),
    "dangling link": lambda library, other: (library.unlink(), library.symlink_to("absent")),
    "writable by all": lambda library, other: library.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_never_loaded_and_is_mended(cluster, damage):
    assert cluster.start("print(answer('a'), answer('b'))").output() == "42 7"
    DAMAGE[damage](*cluster.libraries())
    error = cluster.start(CXX="none").error()
    assert "a for host is damaged in the cache" in error
    assert "there is no compiler here" in error
    assert cluster.start().output() == "42"
    assert cluster.start(CXX="none").output() == "42"


def test_a_named_pipe_for_a_lock_does_not_block(cluster):
    cluster.start().output()
    (library,) = cluster.libraries()
    library.unlink()
    library.with_name("lock").unlink()
    os.mkfifo(library.with_name("lock"))
    assert cluster.start().output() == "42"


@pytest.mark.parametrize("place", ["cache", "cache/kernels", "cache/kernels/host"])
def test_a_foreign_file_in_the_way_is_named_and_kept(cluster, place):
    foreign = cluster.folder / place
    foreign.parent.mkdir(0o700, parents=True, exist_ok=True)
    foreign.write_text("mine")
    error = cluster.start().error()
    assert str(foreign) in error
    assert "Move" in error
    assert foreign.read_text() == "mine"
    assert not cluster.compilations()


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_a_cold_start_needs_no_stderr(cluster, redirection):
    launcher = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    assert cluster.start(launcher=launcher).output() == "42"
