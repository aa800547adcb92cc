"""What a patch checks before it changes anything. Each `expect` raises Mismatch.

People edit their forks. A patch that replaces a computation must therefore use its plan's
`expect_known`. The other checks are for one that only wraps a call, or supplies what is missing.
"""

import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any

from megatron_kernels.megatron.patching import forks
from megatron_kernels.megatron.patching.fingerprints import fingerprint

KNOWN_CODE = Path(__file__).with_name("known_code.json")
# For each "module:name", its known fingerprints and the forks or versions that have each.
# tools/known_code.py writes it.
known: dict[str, dict[str, str]] = json.loads(KNOWN_CODE.read_bytes())["code"]


class Mismatch(Exception):
    """The code to patch is not what the patch was written for."""


class Edited(Mismatch):
    """The code to patch is there, but may compute something else."""


def mismatch(module: str, *names: str, trusted: bool) -> Mismatch | None:
    """Returns the error for the first of these definitions that is missing or unknown, if any."""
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
