"""The lock of torch's extension loader, which DeepSpeed's ops go through."""

import os
import shlex
import sys
import types

import pytest
from distributed import launching
from torch.utils import cpp_extension

from megatron_kernels import BuildError, settings
from megatron_kernels.jit import torch_lock

needs_file_lock = pytest.mark.skipif(
    not hasattr(cpp_extension, "FileBaton"), reason="this torch's lock dies with its process"
)

LOAD = """
import pathlib, torch.utils.cpp_extension
torch.utils.cpp_extension.load("deepspeed_shm_comm", [pathlib.Path(__file__).with_name("op.cpp")])
"""
INIT = """
import deepspeed, megatron_kernels
megatron_kernels.distributed.init("gloo")
"""


@pytest.fixture
def lock(tmp_path):
    """As a killed build leaves it."""
    path = tmp_path / "a b$" / "deepspeed_shm_comm" / "lock"
    path.parent.mkdir(parents=True)
    path.touch()
    return path


@pytest.fixture
def clock(monkeypatch):
    """Each pause takes ten seconds, and then does what `events` has for that moment."""
    clock = types.SimpleNamespace(now=0, events={})

    def sleep(_):
        clock.now += 10
        clock.events.get(clock.now, lambda: None)()

    fake = types.SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep)
    monkeypatch.setattr(torch_lock, "time", fake)
    monkeypatch.setenv(settings.TIMEOUT, "300")
    return clock


@needs_file_lock
@pytest.mark.parametrize(
    ("prefix", "script"),
    [(["-m", "megatron_kernels", "run"], LOAD), ([], INIT)],
    ids=["run", "init"],
)
def test_a_killed_builds_lock_ends_in_an_error_with_the_remedy(tmp_path, lock, prefix, script):
    if script == INIT:
        pytest.importorskip("deepspeed")
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "op.cpp").touch()
    env = launching.environment(
        TORCH_EXTENSIONS_DIR=lock.parents[1], MEGATRON_KERNELS_TIMEOUT=1, DS_ACCELERATOR="cpu"
    )
    done = launching.finish(launching.start([sys.executable, *prefix, tmp_path / "script.py"], env))
    assert done.returncode == 1
    assert done.stderr.count(f"waiting for torch's build lock {lock}\n") == 1
    assert f"`rm {shlex.quote(str(lock))}`" in done.stderr
    assert lock.exists()


def test_a_short_wait_is_silent(lock, clock, capsys):
    clock.events = {20: lock.unlink}
    torch_lock.wait_for(lock)
    assert (clock.now, capsys.readouterr().err) == (20, "")


def test_each_finished_file_restarts_the_limit(lock, clock):
    os.utime(lock.parent, (0, 0))
    clock.events = {250: lock.with_name("first.o").touch}
    with pytest.raises(BuildError, match="finished nothing for 300 s"):
        torch_lock.wait_for(lock)
    assert clock.now == 560


@needs_file_lock
def test_torch_gets_its_own_lock_back():
    original = cpp_extension.FileBaton
    with pytest.raises(KeyError), torch_lock.bounded():
        assert cpp_extension.FileBaton is not original
        raise KeyError
    assert cpp_extension.FileBaton is original


def test_a_torch_with_a_better_lock_is_left_alone(monkeypatch):
    monkeypatch.delattr(cpp_extension, "FileBaton", raising=False)
    with torch_lock.bounded():
        assert not hasattr(cpp_extension, "FileBaton")
