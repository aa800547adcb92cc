"""What the commands print: results on stdout, progress on stderr."""

import contextlib
import json
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from tabulate import tabulate
from tqdm import tqdm

from megatron_kernels import messages
from megatron_kernels.errors import MegatronKernelsError

_LOG_INTERVAL = 10.0  # seconds
_BAR = "{desc}: {n}/{total} |{bar:20}| {elapsed}"
_NUMBER = re.compile(r"[-+.\de]*%?|-?inf|nan")  # or a dash or nothing in place of one


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns under a ruled header. A column of numbers is aligned right."""
    body = [[str(cell) for cell in row] for row in rows]
    columns = zip(*body, strict=True)
    aligns = ["right" if all(map(_NUMBER.fullmatch, cells)) else "left" for cells in columns]
    return tabulate(body, headers, colalign=aligns, disable_numparse=True, preserve_whitespace=True)


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def print_json(obj: object) -> None:
    print(json.dumps(_finite(obj), indent=2, default=str))


def _finite(obj: object) -> object:
    """Returns `obj` with None for each NaN and infinity, which JSON lacks."""
    if isinstance(obj, dict):
        return {key: _finite(value) for key, value in obj.items()}
    if isinstance(obj, list | tuple):
        return [_finite(item) for item in obj]
    return None if isinstance(obj, float) and not math.isfinite(obj) else obj


class Progress:
    """A progress bar, called with (done, total).

    It redraws one line on a terminal, and in a log adds one now and then. tqdm only formats it:
    its own writing would fill a log with carriage returns, and fail on a full stderr.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self._began = self._last_logged = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        line = tqdm.format_meter(
            done, total, now - self._began, prefix=self.label, ascii=True, bar_format=_BAR
        )
        if sys.stderr and sys.stderr.isatty():
            # The cursor goes back to the start, so that any other message overwrites this one.
            messages.say(f"\x1b[K{line}" + ("\n" if done >= total else "\r"))
        elif done >= total or now - self._last_logged >= _LOG_INTERVAL:
            self._last_logged = now
            messages.say(f"{line}\n")


class OutputError(MegatronKernelsError):
    """Results could not be written to stdout."""


@contextlib.contextmanager
def checked_stdout() -> Iterator[None]:
    """Inside, a stdout that is full or closed raises OutputError, and not just any OSError."""
    with contextlib.redirect_stdout(_CheckedStream(sys.stdout)) as stream:
        try:
            yield
        finally:
            stream.flush()


class _CheckedStream:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if self._stream is None:
            raise OutputError("cannot write to stdout: it is closed")
        with _explained(self._stream):
            return self._stream.write(text)

    def flush(self) -> None:
        if self._stream is not None:
            with _explained(self._stream):
                self._stream.flush()


@contextlib.contextmanager
def _explained(stdout: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python flushes stdout again on exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise OutputError(f"cannot write to stdout: {error.strerror}") from None
