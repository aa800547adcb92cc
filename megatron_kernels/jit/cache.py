"""The cache folder: who may write to it, and how whole files get in and out.

    <root>/kernels/<target>/<label>-<key>/<compiler>.so
    <root>/kernels/<target>/<label>-<key>/lock
    <root>/tuning/<name>.json

Files arrive by rename and libraries end in a checksum, so no lock is needed to be right.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron_kernels import settings
from megatron_kernels.errors import BuildError, SettingError

_SEAL_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"(.+)-([0-9a-f]{24})")
_LIBRARY = re.compile(r"[0-9a-f]{16}\.so")
_OURS = re.compile(rf"lock|{_LIBRARY.pattern}|\.[0-9a-f]{{16}}\.partial")


def cache_root(create: bool = False) -> Path:
    """The cache folder, after checking that strangers cannot put code in it."""
    root = settings.cache_folder()
    if create:
        try:
            root.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            root.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise unwritable(root, error) from None
    real = Path(os.path.realpath(root))
    for folder in (real, *real.parents):
        try:
            status = folder.stat()
        except OSError:
            continue
        if problem := _distrust(folder, status, is_root=folder == real):
            raise SettingError(
                f"cannot use {root} as the cache of compiled code: {problem}, "
                f"or set {settings.CACHE} to another folder"
            )
    return root


def _distrust(folder: Path, status: os.stat_result, is_root: bool) -> str:
    mode = status.st_mode
    if not stat.S_ISDIR(mode):
        return f"{folder} is not a folder. Move it away"
    # In a sticky parent such as /tmp, nobody else can replace our folder.
    if mode & stat.S_IWOTH and (is_root or not mode & stat.S_ISVTX):
        return f"any user can write to {folder}. Run `chmod o-w` on it"
    our_groups = (os.getegid(), *os.getgroups())
    if is_root and status.st_uid not in (0, os.geteuid()) and status.st_gid not in our_groups:
        return "it belongs to another user, and to none of your groups. Have it given to your group"
    return ""


def unwritable(path: Path, error: OSError) -> BuildError:
    return BuildError(
        f"cannot write to {path}: {error.strerror}. Make room or get access there, "
        f"or set {settings.CACHE} to a folder that you can write to"
    )


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or all of the new one, even after a crash. Makes missing folders."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        _make_folder(path.parent)
        with open(_create(partial), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


# What we create takes its permissions from its parent and not from the umask, so that a private
# cache stays private and a group's cache stays usable by the whole group.
def _make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    _make_folder(folder.parent)
    mode = folder.parent.stat().st_mode & 0o2775
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode)
        with contextlib.suppress(OSError):  # some network file systems have no chmod
            folder.chmod(mode)


def _create(path: Path) -> int:
    mode = path.parent.stat().st_mode & 0o664
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
    with contextlib.suppress(OSError):  # it may be a colleague's lock
        os.fchmod(descriptor, mode)
    return descriptor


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
        return [path for path in _children(self.folder) if _LIBRARY.fullmatch(path.name)]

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
        # The dynamic loader ignores what follows an ELF file, so the checksum travels inside it.
        write_atomically(self.library(compiler), code + self._seal(code))

    def _seal(self, code: bytes) -> bytes:
        return hashlib.sha256(self.key.encode() + code).digest()

    def create(self) -> None:
        """Makes the folder, or raises BuildError if a library could not be stored in it."""
        try:
            _make_folder(self.folder)
        except OSError as error:
            raise unwritable(self.root, error) from None
        if not os.access(self.folder, os.W_OK):
            raise unwritable(self.folder, OSError(0, "it is read-only"))

    def claim(self, held: contextlib.ExitStack) -> bool:
        """Locks the entry until `held` closes. False if someone else is building it.

        The kernel drops a dead process's flock. Where there is no flock, everyone builds.
        """
        try:
            descriptor = _create(self.folder / "lock")
        except OSError:
            return True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            return not isinstance(error, BlockingIOError)
        held.callback(_unlock, descriptor)
        return True

    def remove(self) -> None:
        """Deletes the files that we write, and the folders that this leaves empty."""
        for path in _children(self.folder):
            if _OURS.fullmatch(path.name):
                path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for folder in (self.folder, *self.folder.parents[:2]):
                folder.rmdir()


def _unlock(descriptor: int) -> None:
    # Closing is not enough: a child forked in the meantime shares the lock.
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def entries(root: Path) -> Iterator[Entry]:
    """Every entry under `root`. Links are not followed, since we make none."""
    for target in _children(root / "kernels"):
        for folder in [] if target.is_symlink() else _children(target):
            if (name := _ENTRY.fullmatch(folder.name)) and not folder.is_symlink():
                yield Entry(root, target.name, label=name[1], key=name[2])


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
