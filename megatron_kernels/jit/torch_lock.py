"""A limit on the wait in torch's extension loader, which builds DeepSpeed's own ops.

Before 2.14, torch locks a build by creating a file, and waits for as long as that file exists.
A build that is killed leaves it behind, and every later job hangs without a word.
"""

import contextlib
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from megatron_kernels import messages, settings
from megatron_kernels.errors import BuildError

_PAUSE = 0.1  # seconds


def wait_for(lock: Path) -> None:
    """Waits for a lock file to go, or raises BuildError if its folder is idle for the timeout.

    It never removes the lock: the holder may be alive on another node.
    """
    timeout = settings.timeout()
    last_change, since, said = None, time.monotonic(), False
    while lock.exists():
        if (change := lock.parent.stat().st_mtime_ns) != last_change:
            last_change, since = change, time.monotonic()
        idle = time.monotonic() - since
        if idle > timeout / 10 and not said:  # not at once: warm starts take the lock too
            said = True
            messages.say(f"megatron_kernels: waiting for torch's build lock {lock}\n")
        if idle > timeout:
            raise BuildError(
                f"torch's build of {lock.parent.name} is locked, and has finished nothing for "
                f"{timeout} s. A killed build leaves its lock behind: if no other job is building "
                f"it, run `rm {shlex.quote(str(lock))}`. For a slow build, raise {settings.TIMEOUT}"
            )
        time.sleep(_PAUSE)


def bounded_baton(cpp_extension: ModuleType) -> type | None:
    """Returns torch's `FileBaton` with a limited wait, or None if torch has a better lock."""
    if not hasattr(cpp_extension, "FileBaton"):
        return None
    methods = {"wait": lambda baton: wait_for(Path(baton.lock_file_path))}
    return type("BoundedBaton", (cpp_extension.FileBaton,), methods)


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """Limits the wait for torch's build lock, for extensions that are loaded inside the block."""
    from torch.utils import cpp_extension  # slow to import

    with contextlib.ExitStack() as restore:
        if baton := bounded_baton(cpp_extension):
            names = vars(cpp_extension)
            restore.callback(names.update, FileBaton=names["FileBaton"])
            names["FileBaton"] = baton
        yield
