"""The libraries in the cache.

    <root>/kernels/<target>/<label>-<key>/<compiler>.so
    <root>/kernels/<target>/<label>-<key>/lock

Files arrive whole and libraries end in a checksum, so no lock is needed to be right.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_kernels.jit import files

_SEAL_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"(.+)-([0-9a-f]{24})")
_LIBRARY = re.compile(r"[0-9a-f]{16}\.so")
_OURS = re.compile(rf"lock|{_LIBRARY.pattern}|{files.PARTIAL.pattern}")


@dataclass(frozen=True)
class Entry:
    """The folder of one key, with a library for each compiler that has built it."""

    root: Path
    target: str
    label: str
    key: str

    @property
    def folder(self) -> Path:
        return self.root / "kernels" / self.target / f"{self.label}-{self.key}"

    def library(self, compiler: str) -> Path:
        return self.folder / f"{compiler}.so"

    def libraries(self) -> list[Path]:
        """Returns this entry's library files, newest first.

        A second compiler is mostly tried because the first was the wrong one.
        """
        found = [path for path in files.children(self.folder) if _LIBRARY.fullmatch(path.name)]
        return sorted(found, key=_modified, reverse=True)

    def has_other_builds(self) -> bool:
        """Whether a library with this label is in the cache under another key."""
        names = (_ENTRY.fullmatch(path.name) for path in files.children(self.folder.parent))
        keys = [name[2] for name in names if name and name[1] == self.label]
        return any(replace(self, key=key).libraries() for key in keys)

    def check_private(self) -> None:
        """Raises SettingError if any user can write to this entry's folder or the two above it.

        The root's own check misses what `chmod -R` did to the folders below it.
        """
        for folder in (self.folder, *self.folder.parents[:2]):
            with contextlib.suppress(OSError):
                if folder.stat().st_mode & stat.S_IWOTH:
                    problem = f"any user can write to {folder}. Run `chmod -R o-w` on the cache"
                    raise files.untrusted(self.root, problem)

    def is_whole(self, library: Path) -> bool:
        """Whether this is, to the last byte, a library that was published under this key."""
        try:
            mode = library.stat().st_mode
            if not stat.S_ISREG(mode) or mode & stat.S_IWOTH:
                return False
            data = library.read_bytes()
        except OSError:
            return False
        return data[-_SEAL_BYTES:] == self._seal(data[:-_SEAL_BYTES])

    def publish(self, compiler: str, code: bytes) -> None:
        library = self.library(compiler)
        # The dynamic loader ignores what follows an ELF file, so the checksum travels inside it.
        sealed = code + self._seal(code)
        # Avoids replacing a whole library: on NFS that would crash the nodes that have mapped it.
        files.write_atomically(library, sealed, replace=False)
        if not self.is_whole(library):
            files.write_atomically(library, sealed)

    def _seal(self, code: bytes) -> bytes:
        return hashlib.sha256(self.key.encode() + code).digest()

    def create(self) -> None:
        """Makes the folder, or raises BuildError if a library could not be stored in it."""
        try:
            files.make_folder(self.folder)
            if not os.access(self.folder, os.W_OK):
                raise OSError(errno.EACCES, "it is read-only", self.folder)
        except OSError as error:
            raise files.unwritable(error.filename or self.folder, error) from None

    def claim(self, held: contextlib.ExitStack) -> bool:
        """Locks the entry until `held` closes. False if someone else is building it.

        The kernel drops a dead process's flock. Where there is no flock, everyone builds.
        """
        try:
            descriptor = files.open_for_writing(self.folder / "lock")
        except OSError:
            return True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            return not isinstance(error, BlockingIOError)
        held.callback(_unlock, descriptor)
        return True

    def own_files(self) -> list[Path]:
        """The files in the folder that we wrote."""
        paths = files.children(self.folder)
        return [path for path in paths if _OURS.fullmatch(path.name) and not path.is_dir()]

    def prune(self) -> None:
        """Removes the folder and those above it in the cache, as far as they are empty."""
        with contextlib.suppress(OSError):
            for folder in (self.folder, *self.folder.parents[:2]):
                folder.rmdir()


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _unlock(descriptor: int) -> None:
    # Closing is not enough: a child forked in the meantime shares the lock.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def entries(root: Path) -> Iterator[Entry]:
    """Every entry under `root`. Links below `kernels` are not followed, since we make none."""
    for target in files.children(root / "kernels"):
        for folder in [] if target.is_symlink() else files.children(target):
            if (name := _ENTRY.fullmatch(folder.name)) and not folder.is_symlink():
                yield Entry(root, target.name, label=name[1], key=name[2])
