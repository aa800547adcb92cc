"""What a cache holds, and how to empty it without touching anybody else's files."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from megatron_kernels.errors import BuildError
from megatron_kernels.jit import files
from megatron_kernels.jit.cache import entries

_TUNING = re.compile(r"[-\w]+-\w+-\d+\.json")  # backend, architecture, lanes


@dataclass(frozen=True)
class Library:
    target: str
    label: str
    path: Path
    bytes: int
    whole: bool


def libraries(root: Path) -> list[Library]:
    return [
        Library(entry.target, entry.label, path, _size(path), entry.is_whole(path))
        for entry in entries(root)
        for path in entry.libraries()
    ]


def tuning_files(root: Path) -> list[Path]:
    paths = files.children(root / "tuning")
    return [path for path in paths if _TUNING.fullmatch(path.name) and path.is_file()]


def clear(root: Path, tuning: bool = False) -> list[Path]:
    """Removes the libraries, and the tuning files if asked. Returns the files that went."""
    found = list(entries(root))
    ours = [path for entry in found for path in entry.own_files()]
    ours += [path for path in files.children(root / "tuning") if files.PARTIAL.fullmatch(path.name)]
    if tuning:
        ours += tuning_files(root)
    failures = []
    for path in ours:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            failures.append(f"{path}: {error.strerror}")
    for entry in found:
        entry.prune()
    if tuning:
        with contextlib.suppress(OSError):
            (root / "tuning").rmdir()
    if failures:
        raise BuildError(
            f"could not remove {len(failures)} of {len(ours)} files, such as {failures[0]}. "
            "Run this as the cache's owner, on a node that can write to it"
        )
    return ours


def _size(path: Path) -> int:
    try:
        return path.lstat().st_size
    except OSError:
        return 0
