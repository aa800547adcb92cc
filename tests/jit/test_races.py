"""Many processes and threads on one cold cache."""

import signal

import pytest

WAITING = "waiting for another process to compile a for host"
BROKEN_LOCKS = {
    "flock fails": "def flock(*_): raise OSError(errno.ENOSYS, 'not implemented')",
    "flock does nothing": "def flock(*_): pass",
    "no hard links either": "def flock(*_): raise OSError(errno.EPERM, 'no')\nos.link = flock",
}


def test_sixteen_ranks_compile_once_and_say_what_they_wait_for(cluster):
    cluster.gate.touch()
    ranks = [cluster.start() for _ in range(16)]
    cluster.wait_until(lambda: sum(WAITING in rank.said for rank in ranks) == 15)
    cluster.gate.unlink()
    assert [rank.output() for rank in ranks] == ["42"] * 16
    assert len(cluster.compilations()) == 1
    assert sorted(rank.said for rank in ranks) == [
        "megatron_kernels: compiling a for host with cxx\n",
        *[f"megatron_kernels: {WAITING}\n"] * 15,
    ]


def test_ranks_share_out_a_long_list(cluster):
    for value in range(20):
        (cluster.headers / f"k{value}.h").write_text(f"#define VALUE {value}\n")
    code = """
names = [f"k{value}" for value in range(20)]
jit.build(recipe(), [source(name) for name in names])
print([answer(name) for name in names])"""
    cluster.gate.touch()
    ranks = [cluster.start(code) for _ in range(3)]
    cluster.wait_until(lambda: len(cluster.compilations()) == 3)
    cluster.gate.unlink()
    assert [rank.output() for rank in ranks] == [str(list(range(20)))] * 3
    assert len(cluster.compilations()) == 20


@pytest.mark.parametrize("fault", BROKEN_LOCKS)
def test_ranks_are_right_without_locks(cluster, fault):
    cluster.gate.touch()
    code = f"import errno, fcntl\n{BROKEN_LOCKS[fault]}\nfcntl.flock = flock\nprint(answer())"
    ranks = [cluster.start(code) for _ in range(8)]
    cluster.wait_until(lambda: len(cluster.compilations()) == 8)
    cluster.gate.unlink()
    assert [rank.output() for rank in ranks] == ["42"] * 8
    (library,) = cluster.libraries()
    assert sorted(path.name for path in library.parent.iterdir()) == [library.name, "lock"]


def test_threads_compile_each_library_once(cluster):
    code = """
from concurrent.futures import ThreadPoolExecutor
print(list(ThreadPoolExecutor(8).map(answer, "abababab")))"""
    assert cluster.start(code).output() == str([42, 7] * 4)
    assert len(cluster.compilations()) == 2


def test_a_frozen_builder_is_given_up_on_and_later_replaces_nothing(cluster):
    cluster.gate.touch()
    frozen = cluster.start()
    cluster.wait_until(cluster.compilations)
    frozen.process.send_signal(signal.SIGSTOP)
    cluster.gate.unlink()

    # Only the wait is made short: a busy machine must not time the compilation out.
    code = """
from megatron_kernels import settings
settings.timeout = iter([1, 300]).__next__
print(answer())"""
    waiter = cluster.start(code)
    assert waiter.output() == "42"
    assert WAITING in waiter.said
    assert "gave up waiting for a for host after 1 s" in waiter.said

    (library,) = cluster.libraries()
    inode = library.stat().st_ino
    frozen.process.send_signal(signal.SIGCONT)
    assert frozen.output() == "42"
    assert library.stat().st_ino == inode


def test_a_waiting_rank_takes_over_from_a_killed_one(cluster):
    cluster.gate.touch()
    builder = cluster.start()
    cluster.wait_until(cluster.compilations)
    waiter = cluster.start()
    cluster.wait_until(lambda: WAITING in waiter.said)
    builder.kill()
    cluster.gate.unlink()
    assert waiter.output() == "42"
    assert "gave up" not in waiter.said


def test_a_worker_forked_during_a_build_does_not_keep_the_lock(cluster):
    code = """
import contextlib, time
from megatron_kernels.jit.cache import Entry
entry = Entry(jit.cache_root(create=True), "host", "a", recipe().key(source("a")))
entry.create()
with contextlib.ExitStack() as held:
    entry.claim(held)
    if not (worker := os.fork()):
        time.sleep(100)
        os._exit(0)
with contextlib.ExitStack() as held:
    print(entry.claim(held))
os.kill(worker, 9)"""
    assert cluster.start(code).output() == "True"


def test_a_build_survives_the_cache_being_cleared(cluster):
    cluster.gate.touch()
    builder = cluster.start()
    cluster.wait_until(cluster.compilations)
    clear = "from megatron_kernels.jit import inventory; inventory.clear(jit.cache_root())"
    cluster.start(clear).output()
    assert not list(cluster.cache.iterdir())
    cluster.gate.unlink()
    assert builder.output() == "42"
