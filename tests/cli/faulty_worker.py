"""A report's worker in which some kernels go wrong, each in a way of its own."""

import ctypes
import getpass
import os
import socket
import time
from pathlib import Path

from megatron_kernels.report import worker
from megatron_kernels.runtime import kernel


def main(faults, hanging, *arguments):
    """`faults` maps the start of a library's label to what its launch does."""
    real = kernel.Instance.run

    def run(self, *launch):
        fault = next((f for start, f in faults.items() if self._label.startswith(start)), None)
        if fault == "segfault":
            os.write(2, f"fault on {socket.gethostname()} in {Path.home()}/a.so\n".encode())
            ctypes.string_at(0)
        elif fault == "hang":
            for _ in range(600):  # the first jump may come before the supervisor starts to wait
                hanging.touch()
                time.sleep(1)
        elif fault == "sticky":
            worker.Runner.device_works = lambda _: False
            kernel.Instance.run = None
            raise RuntimeError(f"an illegal memory access by {getpass.getuser()}")
        real(self, *launch)

    kernel.Instance.run = run
    worker.main(*arguments)
