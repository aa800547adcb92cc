"""The cache folder: who may write to it, and how whole files get into it."""

import contextlib
import errno
import functools
import os
import re
import stat
import tempfile
from pathlib import Path

from megatron_kernels import settings
from megatron_kernels.errors import BuildError, SettingError

# A file that is being written, or whose writer was killed.
PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")


def cache_root(create: bool = False) -> Path:
    """The cache folder, after checking that strangers cannot put code in it."""
    root = settings.cache_folder()
    if create:
        try:
            for folder in (*reversed(root.parents), root):
                if not folder.exists():
                    folder.mkdir(0o700 if folder == root else 0o755, exist_ok=True)
        except OSError as error:
            raise unwritable(root, error) from None
    if problem := _distrust(Path(os.path.realpath(root))):
        raise untrusted(root, problem)
    return root


def library_root(create: bool = False) -> Path:
    """Returns the cache folder or, for debug builds, a private folder of this process."""
    return _debug_folder() if settings.debug() else cache_root(create)


@functools.cache
def _debug_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="megatron_kernels-debug-"))
    except OSError as error:
        raise BuildError(f"cannot make a folder for debug builds: {error}. Set TMPDIR") from None


def _distrust(root: Path) -> str:
    anyone_could_create = False
    for folder in (*reversed(root.parents), root):
        try:
            status = folder.stat()
        except OSError:
            break
        if not stat.S_ISDIR(status.st_mode):
            return f"{folder} is not a folder. Move it away"
        if anyone_could_create and not _belongs_to_us(status):
            return (
                f"another user made {folder}, and it is in none of your groups. Ask them to fix it"
            )
        anyone_could_create = bool(status.st_mode & stat.S_IWOTH)
        # In a sticky parent such as /tmp, nobody else can replace our folder.
        if anyone_could_create and (folder == root or not status.st_mode & stat.S_ISVTX):
            return f"any user can write to {folder}. Run `chmod o-w` on it"
    return ""


def _belongs_to_us(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) or status.st_gid in (os.getegid(), *os.getgroups())


def untrusted(root: Path, problem: str) -> SettingError:
    return SettingError(
        f"cannot use {root} as the cache of compiled code: {problem}, "
        f"or set {settings.CACHE} to another folder"
    )


def unwritable(path: Path, error: OSError) -> BuildError:
    in_the_way = error.errno in (errno.EEXIST, errno.EISDIR, errno.ENOTDIR)
    remedy = "Move away what is in its place" if in_the_way else "Make room or get access there"
    return BuildError(
        f"cannot write to {path}: {error.strerror}. {remedy}, "
        f"or set {settings.CACHE} to a folder that you can write to"
    )


def write_atomically(path: Path, data: bytes, replace: bool = True) -> None:
    """Writes a file so that readers see the old one or all of the new one, even after a crash.

    Makes missing folders. With `replace=False` an existing file stays, if hard links work there.
    """
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        make_folder(path.parent)
        with open(open_for_writing(partial), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if replace or not _link_unless_present(partial, path):
            os.replace(partial, path)
    except OSError as error:
        raise unwritable(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _link_unless_present(source: Path, path: Path) -> bool:
    """Hard-links `path` to `source` unless it exists. Returns False if linking is not possible."""
    try:
        os.link(source, path)
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True


def make_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    make_folder(folder.parent)
    parent = folder.parent.stat()
    try:
        folder.mkdir(parent.st_mode & 0o775)
    except FileExistsError:
        if not folder.is_dir():
            raise
    else:
        _inherit(folder, parent, 0o2775)


def open_for_writing(path: Path) -> int:
    parent = path.parent.stat()
    # Without O_NONBLOCK, a named pipe in this place would block for ever.
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    descriptor = os.open(path, flags, parent.st_mode & 0o664)
    _inherit(descriptor, parent, 0o664)
    return descriptor


def _inherit(file: Path | int, parent: os.stat_result, mask: int) -> None:
    """Gives a file its folder's group and masked permissions, whatever the umask.

    A private cache then stays private, and a group's stays usable by the group.
    """
    # The file may be a colleague's lock, and some network file systems have neither call.
    with contextlib.suppress(OSError):
        os.chown(file, -1, parent.st_gid)
    with contextlib.suppress(OSError):
        os.chmod(file, parent.st_mode & mask)


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
