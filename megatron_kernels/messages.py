"""Notes to the user on stderr. A job must not fail because its log cannot be written."""

import contextlib
import os
import sys


def say(text: str) -> None:
    """Writes `text` as it is, in one piece, so that the lines of many ranks do not interleave."""
    stream, is_original = sys.stderr, sys.stderr is sys.__stderr__
    if stream is None:  # Python was started with it closed
        return
    with contextlib.suppress(OSError, ValueError):
        if is_original:
            # What a failed write leaves in Python's buffer would make the exit status 120.
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
        else:
            stream.write(text)
            stream.flush()
