"""A compiler found on this machine."""

import hashlib
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from megatron_kernels.errors import BuildError


@dataclass(frozen=True)
class Compiler:
    """The parts of a command that depend on where a toolchain is installed.

    Portable flags belong to the Recipe.
    """

    command: tuple[str, ...]  # the executable's full path, then flags that locate its parts
    remedy: str  # ends the message of a failed build
    link_flags: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def identity(self) -> str:
        """A hash that tells compilers apart without running them, so a warm start runs nothing.

        An executable counts by its size and first pages, which hold its build id, and not by
        its path or date, which differ between nodes that have the same compiler.
        """
        digest = hashlib.sha256(_libc_version().encode())
        for word in self.command:
            if os.path.isabs(word) and os.path.isfile(word) and os.access(word, os.R_OK):
                with open(word, "rb") as file:
                    digest.update(b"%d\0%b" % (os.path.getsize(word), file.read(1 << 16)))
            else:
                digest.update(os.fsencode(word) + b"\0")
        return digest.hexdigest()[:16]

    @cached_property
    def version(self) -> str:
        """The line of `--version` that has the version number."""
        try:
            output = subprocess.run(
                [*self.command, "--version"],
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=30,
            ).stdout.decode(errors="replace")
        except (OSError, subprocess.TimeoutExpired):
            output = ""
        found = re.search(r"^.*\d+\.\d+.*$", output, re.MULTILINE)
        # clang adds the address and commit of its sources.
        return re.sub(r" \(\w+://.*\)", "", found[0]).strip() if found else "version unknown"

    def error(self, problem: str, remedy: str = "") -> BuildError:
        return BuildError(f"{self.command[0]} ({self.version}) {problem}\n{remedy or self.remedy}")


def _libc_version() -> str:
    # One compiler links against another C library on another system.
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (OSError, ValueError):
        return ""
