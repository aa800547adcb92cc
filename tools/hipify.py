#!/usr/bin/env python3
"""Generates csrc/hip from csrc/cuda with the hipify that torch ships.

The output is committed, so that nothing is hipified on a user's machine.
"""

import argparse
import contextlib
import io
import shutil
import sys
import tempfile
from pathlib import Path

from torch.utils.hipify import hipify_python

CSRC = Path(__file__).resolve().parents[1] / "csrc"
BY_HAND = {"vendor.cuh"}


def generate() -> dict[Path, str]:
    """Returns the text of each generated file, by its path."""
    sources = [path for path in sorted((CSRC / "cuda").iterdir()) if path.name not in BY_HAND]
    return {CSRC / "hip" / source.name: _hipify(source) for source in sources}


def _hipify(source: Path) -> str:
    # On a copy, since hipify writes beside its input.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        copy = shutil.copy(source, folder)
        results = hipify_python.hipify(
            project_directory=folder,
            output_directory=folder,
            extra_files=[copy],
            hipify_extra_files_only=True,
            is_pytorch_extension=True,
            show_progress=False,
        )
        text = Path(results[copy].hipified_path).read_text()
    text = text[text.index(source.read_text().splitlines()[0]) :]  # hipify's own banner goes
    banner = f"// Generated from csrc/cuda/{source.name} by tools/hipify.py. Do not edit.\n"
    return banner + text.replace('#include "cuda/', '#include "hip/')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if stale")
    check = parser.parse_args().check
    wanted = generate()
    stale = [p for p, text in wanted.items() if not p.exists() or p.read_text() != text]
    orphans = [p for p in (CSRC / "hip").iterdir() if p not in wanted and p.name not in BY_HAND]
    if check:
        for path in stale + orphans:
            print(f"{path} is stale: run tools/hipify.py", file=sys.stderr)
        return bool(stale or orphans)
    for path in stale:
        path.write_text(wanted[path])
    for path in orphans:
        path.unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
