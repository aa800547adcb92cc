"""A small cluster in a temporary folder: sources, a cache, a real g++, and ranks to start."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PATIENCE = 120  # seconds; reached only by a test that has already failed

# g++, after noting its process id and waiting at the gate.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && exec {gxx} --version
echo $$ >> {log}
while [ -e {gate} ]; do sleep 0.05; done
{body}
exec {gxx} "$@"
"""


class Rank:
    def __init__(self, command, environment, log):
        self.log = log
        with open(log, "wb") as stderr:
            self.process = subprocess.Popen(
                command,
                env=environment,
                cwd=log.parent,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def said(self):
        return self.log.read_text()

    def output(self):
        stdout = self.process.communicate(timeout=PATIENCE)[0]
        assert self.process.returncode == 0, self.said
        return stdout.decode().strip()

    def error(self):
        self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 1, self.said
        assert "Traceback" not in self.said
        return self.said

    def kill(self):
        """As a scheduler does: the rank and ninja at once, with no time to clean up."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.headers = folder / "csrc"
        self.temporary = folder / "tmp"
        self.gate = folder / "gate"
        self.ranks = []
        self.headers.mkdir(parents=True)
        self.temporary.mkdir()
        (self.headers / "shared.h").write_text("#define BASE 40\n")
        (self.headers / "a.h").write_text('#include "shared.h"\n#define VALUE BASE + 2\n')
        (self.headers / "b.h").write_text("#define VALUE 7\n")
        self.cxx = self.compiler("cxx")

    def compiler(self, name, body=""):
        path = self.folder / name
        places = {"gxx": shutil.which("g++"), "log": self.folder / "runs", "gate": self.gate}
        quoted = {key: shlex.quote(str(place)) for key, place in places.items()}
        path.write_text(COMPILER.format(body=body, **quoted))
        path.chmod(0o755)
        return path

    def compilations(self):
        """The process id of each, in the order in which they started."""
        log = self.folder / "runs"
        return [int(pid) for pid in log.read_text().split()] if log.exists() else []

    def libraries(self):
        return sorted(self.cache.glob("kernels/*/*/*.so"))

    def start(self, code="print(answer())", launcher=(), **settings):
        """A setting of None is unset."""
        environment = {
            "PATH": os.environ["PATH"],
            "CXX": self.cxx,
            "TMPDIR": self.temporary,
            "MAX_JOBS": 1,
            "MEGATRON_KERNELS_CACHE": self.cache,
            "PYTHONDONTWRITEBYTECODE": 1,
            **settings,
        }
        script = Path(__file__).with_name("rank.py")
        rank = Rank(
            [*launcher, sys.executable, script, self.headers, code],
            {name: str(value) for name, value in environment.items() if value is not None},
            self.folder / f"rank{len(self.ranks)}.log",
        )
        self.ranks.append(rank)
        return rank

    def mounted(self, mounts):
        """A launcher that first runs shell commands in a mount namespace of its own."""
        unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
        probe = [*unshare, 'mount -t tmpfs none "$0"', self.temporary]
        if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("this machine does not allow mounts in a user namespace")
        return [*unshare, f'{mounts}\nexec "$@"', "sh"]

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def close(self):
        self.gate.unlink(missing_ok=True)
        for rank in self.ranks:
            rank.kill()
            rank.process.stdout.close()


@pytest.fixture
def cluster(tmp_path):
    """Every path in it has the characters that break shells and ninja files."""
    with contextlib.closing(Cluster(tmp_path / "it's $HOME: `é` #1")) as cluster:
        yield cluster
