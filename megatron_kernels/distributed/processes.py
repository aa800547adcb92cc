"""Facts about this process's launch that only its ancestors have, read from /proc."""

import os
from pathlib import Path
from typing import NamedTuple


class _Status(NamedTuple):
    parent: int
    group: int
    has_terminal: bool


def is_command_of(task: int) -> bool:
    """Whether this process is what `task` was started to run, and was not typed at its prompt.

    An interactive shell has a terminal, and gives each command a process group of its own.
    """
    status = _status(task)
    return status is not None and (not status.has_terminal or status.group == os.getpgrp())


def launcher_environment(mark: str) -> dict[str, str] | None:
    """Returns the environment of the ancestor that set the variable `mark` for this process.

    Returns None if it cannot be read.
    """
    pid = os.getppid()
    while (environment := _environment(pid)) is not None and (status := _status(pid)):
        if environment.get(mark) != os.environ[mark]:
            return environment
        pid = status.parent
    return None


def _status(pid: int) -> _Status | None:
    try:
        after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return None
    _state, parent, group, _session, terminal = after_name.split()[:5]
    return _Status(int(parent), int(group), int(terminal) != 0)


def _environment(pid: int) -> dict[str, str] | None:
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return None
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}
