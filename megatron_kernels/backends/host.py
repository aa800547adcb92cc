"""Finds programs and libraries on this machine, without running anything."""

import ctypes
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from megatron_kernels import settings
from megatron_kernels.errors import BuildError


def which(program: str) -> Path | None:
    found = shutil.which(os.path.expanduser(program))
    return Path(os.path.abspath(found)) if found else None


def first_program(candidates: Iterable[Path | None]) -> Path | None:
    return next((path for path in candidates if path and shutil.which(path)), None)


def in_site_packages(pattern: str) -> list[Path]:
    """Returns the files on sys.path that match a glob pattern, without importing anything."""
    return [path for entry in sys.path if entry for path in sorted(Path(entry).glob(pattern))]


def cxx() -> list[str]:
    """The host's C++ compiler: CXX, which may have arguments as in `ccache g++`, else g++."""
    value = settings.text("CXX")
    try:
        # A path with spaces in it is usually typed without quotes.
        words = [value] if value and which(value) else shlex.split(value) or ["g++"]
    except ValueError:
        words = [value]
    program = which(words[0])
    if program is None:
        problem = f"CXX is {value!r}, which is not a program" if value else "g++ is not on PATH"
        raise BuildError(f"{problem}. Install g++, or set CXX to a C++17 compiler")
    return [str(program), *words[1:]]


def loaded_library(name: str) -> Path | None:
    """The file of a library in this process, such as libsycl.so.8.0.0 for "libsycl"."""
    # Wheels may rename the libraries that they bundle, by adding a hash.
    pattern = re.compile(rf"{name}(-preview|-[0-9a-f]{{8}})?\.so[-.\w]*")
    return next((path for _, path in _mappings() if pattern.fullmatch(path.name)), None)


def provider(symbol: str, user: Path) -> Path | None:
    """Returns the library from which the loaded library `user` gets `symbol`, or None."""
    function = getattr(ctypes.CDLL(str(user), mode=os.RTLD_NOLOAD), symbol, None)
    if function is None:
        return None
    address = ctypes.cast(function, ctypes.c_void_p).value
    return next((path for addresses, path in _mappings() if address in addresses), None)


def _mappings() -> Iterator[tuple[range, Path]]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        if b".so" in name:
            start, end = (int(bound, 16) for bound in addresses.split(b"-"))
            # An upgrade during the run unlinks a library, which stays loaded under its name.
            yield range(start, end), Path(os.fsdecode(name.removesuffix(b" (deleted)")))
