"""What the commands print: results on stdout, progress on stderr."""

import json
import math
import sys
import time
from collections.abc import Iterable, Sequence

_LOG_INTERVAL = 10.0  # seconds


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns under a ruled header. A column of numbers is aligned right."""
    body = [[str(cell) for cell in row] for row in rows]
    columns = list(zip(headers, *body, strict=True))
    widths = [max(map(len, column)) for column in columns]
    aligns = [">" if body and all(map(_is_number, column[1:])) else "<" for column in columns]
    return "\n".join(
        "  ".join(
            f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=True)
        ).rstrip()
        for row in [headers, ["-" * width for width in widths], *body]
    )


def _is_number(cell: str) -> bool:
    try:
        float(cell.removesuffix("%").strip("-") or "0")
    except ValueError:
        return False
    return True


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def print_json(obj: object) -> None:
    print(json.dumps(_finite(obj), indent=2, default=str))


def _finite(obj: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(obj, dict):
        return {key: _finite(value) for key, value in obj.items()}
    if isinstance(obj, list | tuple):
        return [_finite(item) for item in obj]
    return None if isinstance(obj, float) and not math.isfinite(obj) else obj


class Progress:
    """Call with (done, total). Redraws one line on a terminal; in a log, adds one now and then."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._last_logged = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        line = f"{self.label}: {done}/{total}"
        if sys.stderr.isatty():
            # The cursor goes back to the start, so that any other message overwrites this one.
            sys.stderr.write(f"\x1b[K{line}" + ("\n" if done >= total else "\r"))
        elif done >= total or time.monotonic() - self._last_logged >= _LOG_INTERVAL:
            self._last_logged = time.monotonic()
            sys.stderr.write(f"{line}\n")
        sys.stderr.flush()
