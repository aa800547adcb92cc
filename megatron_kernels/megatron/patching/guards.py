"""What a patch checks before it changes anything. Each `expect` raises Mismatch.

People edit their forks. A patch that replaces a computation must therefore use `expect_known`.
The other checks are for one that only wraps a call, or supplies something that is missing.
"""

import contextlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_kernels.megatron import forks
from megatron_kernels.megatron.patching.fingerprints import fingerprint

KNOWN_CODE = Path(__file__).with_name("known_code.json")
# By "module:name", each fingerprint and who has that code. tools/known_code.py writes it.
known: dict[str, dict[str, str]] = json.loads(KNOWN_CODE.read_bytes())["code"]
_trusting = False
_skipped: list[str] = []


class Mismatch(Exception):
    """The code to patch is not what the patch was written for."""


class Edited(Mismatch):
    """The code to patch is there, but may compute something else."""


@contextlib.contextmanager
def planning(trusted: bool) -> Iterator[list[str]]:
    """Collects the code that one plan skips. Edited code passes for known if `trusted`."""
    global _trusting, _skipped
    outer = _trusting, _skipped  # a plan may import a module that has patches of its own
    _trusting, _skipped = trusted, []
    try:
        yield _skipped
    finally:
        _trusting, _skipped = outer


def expect_known(module: ModuleType | str, *names: str) -> None:
    """Checks that each of `names`, such as "RMSNorm.forward", is code that we have read."""
    module = module if isinstance(module, str) else module.__name__
    if found := mismatch(module, *names, trusted=_trusting):
        raise found
    watch(module, *names)


def watch(module: str, *names: str) -> None:
    """Makes the patch step back whenever a script has replaced one of `names`."""
    # A constructor has done its work by then, and ZeRO-3 replaces them all.
    _skipped.extend(f"{module}:{name}" for name in names if "__init__" not in name)


def mismatch(module: str, *names: str, trusted: bool) -> Mismatch | None:
    folders = forks.folders(module.partition(".")[0])
    for name in names:
        found = fingerprint(folders, module, name)
        if found is None:
            return Mismatch(f"the source of {module} has no {name}")
        if found not in known.get(f"{module}:{name}", ()) and not trusted:
            return Edited(
                f"{name} in {module} has been edited, or is of a version that is not known"
            )
    return None


def contains(code: Any, *phrases: str) -> bool:
    """Searches the source without its comments and white space, so that layout does not matter."""
    try:
        source = re.sub(r"#.*|\\\n|\s", "", inspect.getsource(code))
    except (OSError, TypeError) as error:
        raise Mismatch(f"the source of {code.__name__} cannot be read") from error
    return all(phrase.replace(" ", "") in source for phrase in phrases)


def script_contains(text: str) -> bool:
    script = Path(sys.argv[0])
    return script.is_file() and text.encode() in script.read_bytes()


def expect(code: Any, *phrases: str) -> None:
    for phrase in phrases:
        if not contains(code, phrase):
            raise Mismatch(f"{code.__name__} does not contain `{phrase}`")
