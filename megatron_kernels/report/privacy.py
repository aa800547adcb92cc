"""Takes paths, and the names of the user and the host, out of text that is meant to be posted."""

import contextlib
import getpass
import os
import re
import socket
import sys
import tempfile

from megatron_kernels import settings
from megatron_kernels.backends import CSRC

# From a slash that starts a word, or follows an option such as -isystem, to the end of that word.
_PATH = re.compile(
    r"""(?:(?<![\w./-])(--?[A-Za-z][\w-]*)|(?<![\w.>)\]/]))(?:~\w*|\.{1,2})?/[^\s'"`:,;()]+"""
)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")  # a colour's last letter would hide a path


def scrub(text: str) -> str:
    text = _TERMINAL_CODES.sub("", text)
    # Folders that we know of go first, since a space in one would end the pattern's match.
    for folder in sorted(_known_folders(), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(folder)}(?!\w)", "/folder", text)
    text = _PATH.sub(r"\1<path>", text)
    for name, stand_in in _names().items():
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stand_in, text, flags=re.I)
    return text


def _known_folders() -> set[str]:
    folders = [os.path.expanduser("~"), sys.prefix, str(CSRC.parent), *sys.path]
    folders += [os.path.expanduser(settings.text(name)) for name in settings.NAMES]
    with contextlib.suppress(OSError):
        folders += [tempfile.gettempdir(), os.getcwd()]
    return {folder.rstrip("/") for folder in folders if re.match("/[^/]", folder)}


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return {name: stand_in for name, stand_in in names.items() if name}
