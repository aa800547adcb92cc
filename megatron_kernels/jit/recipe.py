"""What a library is made from, and the key that follows from it."""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_kernels.jit.compiler import Compiler

# Raise this when the layout of the cache or of its files changes.
_FORMAT = 1
_SUFFIXES = (".h", ".cuh")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """The translation unit of one library."""

    label: str
    text: str
    name: str = field(default="", compare=False)  # to put after the recipe's `build_command`


def read_tree(root: Path) -> dict[str, bytes | None]:
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in files if p.suffix in _SUFFIXES}


class Headers:
    """A tree of headers, each read once: on first use, or earlier by `read_tree`."""

    def __init__(
        self,
        root: Path,
        search: Sequence[str] = (".",),
        already_read: dict[str, bytes | None] | None = None,
    ) -> None:
        self.root = root
        self.search = tuple(search)  # the include path, relative to the root
        self._files = dict(already_read or {})

    def include_flags(self, root: Path) -> list[str]:
        return [f"-I{root / folder}" for folder in self.search]

    def used_by(self, text: str) -> dict[str, bytes]:
        """The headers that `text` can reach, by path from the root, on either side of any #if."""
        found: dict[str, bytes] = {}
        unscanned = [(".", text.encode())]
        while unscanned:
            folder, contents = unscanned.pop()
            for bracket, included in _INCLUDE.findall(contents):
                for base in (folder, *self.search) if bracket == b'"' else self.search:
                    name = posixpath.normpath(posixpath.join(base, included.decode()))
                    header = self._read(name)
                    if header is not None:
                        if name not in found:
                            found[name] = header
                            unscanned.append((posixpath.dirname(name), header))
                        break
        return found

    def _read(self, name: str) -> bytes | None:
        if name not in self._files:
            path = self.root / name
            inside = not name.startswith(("/", "../"))
            self._files[name] = path.read_bytes() if inside and path.is_file() else None
        return self._files[name]


@dataclass(frozen=True)
class Recipe:
    """How to build for one target. No path enters a key, so a cache and the package can move."""

    target: str  # names the folder in the cache
    headers: Headers
    suffix: str  # the source file's extension
    flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    find_compiler: Callable[[], Compiler]  # runs no subprocess; BuildError if there is none
    check_compiler: Callable[[Compiler], None] | None = None  # called only before compiling
    runtime: str = ""  # the version of what the library will be loaded next to
    variables: Mapping[str, str] = field(default_factory=dict)  # for the compiler, and in the key
    hidden_variables: tuple[str, ...] = ()  # patterns of variables that the compiler must not see
    build_command: str = ""  # what a user types to build ahead of time

    def environment(self, compiler: Compiler) -> dict[str, str]:
        hidden = re.compile("|".join(self.hidden_variables))
        inherited = {name: v for name, v in os.environ.items() if not hidden.fullmatch(name)}
        return {**inherited, **self.variables, **compiler.environment}

    def key(self, source: Source) -> str:
        headers = self.headers.used_by(source.text)
        parts = (
            (_FORMAT, os.uname().sysname, os.uname().machine),
            (self.target, self.runtime, self.suffix, self.flags, self.link_flags),
            sorted(self.variables.items()),
            source.text,
            sorted((name, hashlib.sha256(data).hexdigest()) for name, data in headers.items()),
        )
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
