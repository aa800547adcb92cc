"""`forked_ranks.py RANKS WORDS` starts a job as torchrun would, without importing torch again."""

import contextlib
import os
import signal
import sys

from fork_server import run_as_python


def fork_ranks(count):
    """Returns only in a rank. As under torchrun, one that fails ends the job with status 1."""
    os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1")
    ranks = set()
    for rank in map(str, range(int(count))):
        if not (child := os.fork()):
            return os.environ.update(RANK=rank, LOCAL_RANK=rank)
        ranks.add(child)
    while ranks:
        child, status = os.wait()
        ranks.remove(child)
        for other in ranks if status else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(other, signal.SIGKILL)
        if status:
            os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    fork_ranks(sys.argv[1])
    run_as_python(sys.argv[2:])
