"""Starts Python commands by forking a process that has imported torch and this package.

That saves seconds each. As a script this is that server. A test of importing the package must
start its own process.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PRELOADED = (
    "megatron_kernels.cli.run",
    "megatron_kernels.cli.verify",
    # What torch's optimizers and megatron-core would import.
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed._tensor",
)
_READ_AT_START = ("PYTHON", "TORCH_LOGS", "LD_", "OMP_")
_READ_BY_US = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")


def can_start(command, env):
    def fixed(variables):
        found = (name for name in variables if name.startswith(_READ_AT_START))
        return {name: variables[name] for name in found if name not in _READ_BY_US}

    is_python = command[0] == sys.executable and command[1].endswith(("-m", "-c", ".py"))
    is_launcher = "torch.distributed.run" in command  # whose ranks read its environment in /proc
    is_this_version = env.get("PYTHONPATH", "").split(os.pathsep)[0] == str(ROOT)
    return is_python and is_this_version and not is_launcher and fixed(env) == fixed(_server()[1])


@functools.cache
def _server():
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, __file__], env=env, **pipes)
    atexit.register(server.communicate)
    return server, env


class Process:
    """As much of Popen as the tests use. The process leads a group of its own."""

    def __init__(self, command, env, cwd):
        self.args, self.returncode, self._folder = command, None, Path(tempfile.mkdtemp())
        server = _server()[0]
        request = command[1:], env, os.path.abspath(cwd or "."), str(self._folder)
        print(json.dumps(request), file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())

    def communicate(self, timeout):
        deadline = time.monotonic() + timeout
        while not (self._folder / "status").is_symlink():
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        self.returncode = int(os.readlink(self._folder / "status"))
        texts = [(self._folder / name).read_text(errors="replace") for name in ("1", "2")]
        shutil.rmtree(self._folder)
        return texts


def run_as_python(words):
    """Does what `python WORDS` would, for a script, `-m` or `-c`, and ends the process."""
    status = 0
    try:
        if words[0] == "-m":
            sys.argv, sys.path[0] = words[1:], os.getcwd()
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        elif words[0] == "-c":
            sys.argv, sys.path[0] = ["-c", *words[2:]], os.getcwd()
            exec(words[1], {"__name__": "__main__"})
        else:
            sys.argv, sys.path[0] = words, str(Path(words[0]).resolve().parent)
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as error:
        status = error.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    # All that Python does at exit, but for freeing torch's objects, which takes half a second.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _serve():
    """Returns only in a new process, with the words of its command."""
    gc.set_threshold(50_000)  # importing makes many objects and little garbage
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each process would scan, and so copy, all of those modules
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        words, env, cwd, folder = json.loads(line)
        if leader := os.fork():
            print(leader, flush=True)
            continue
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open(f"{folder}/{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os.symlink(str(status), f"{folder}/status")  # which appears whole
            os._exit(0)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        sys.path[1:1] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
        sys.dont_write_bytecode = False  # a fork's copy is compiled once, and not in every run
        importlib.invalidate_caches()
        return words
    raise SystemExit


if __name__ == "__main__":
    run_as_python(_serve())
