"""Show the cache of compiled kernels, or clear it.

Clearing removes only files that megatron-kernels wrote. Tuning results take GPU time to get
back, so they stay unless --tuning is given too.
"""

import argparse
import dataclasses
import itertools
from pathlib import Path

from megatron_kernels import jit
from megatron_kernels.backends.tuning import damaged
from megatron_kernels.cli import output
from megatron_kernels.errors import SettingError
from megatron_kernels.jit import inventory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove the compiled kernels")
    parser.add_argument(
        "--tuning", action="store_true", help="with --clear, remove the tuning results too"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every library")


def run(args: argparse.Namespace) -> int:
    if args.tuning and not args.clear:
        raise SettingError("--tuning says what --clear removes; give both")
    root = jit.cache_root()
    removed = inventory.clear(root, tuning=args.tuning) if args.clear else []
    libraries = inventory.libraries(root)
    tuning = inventory.tuning_files(root)
    if args.json:
        output.print_json(
            {
                "folder": root,
                "libraries": [dataclasses.asdict(library) for library in libraries],
                "tuning": tuning,
                "damaged_tuning": damaged(tuning),
                "removed": removed,
            }
        )
    elif args.clear:
        print(f"Removed {output.plural(len(removed), 'file')} from {root}")
        if tuning:
            print(f"Kept {output.plural(len(tuning), 'tuning file')}; --tuning removes those too")
    else:
        print(_describe(root, libraries, tuning))
    return 0


def _describe(root: Path, libraries: list[inventory.Library], tuning: list[Path]) -> str:
    if not libraries and not tuning:
        return f"The cache at {root} is empty"
    rows = []
    for target, group in itertools.groupby(libraries, lambda library: library.target):
        built = list(group)
        size = sum(library.bytes for library in built) / 2**20
        broken = sum(not library.whole for library in built)
        rows.append((target, len(built), broken, f"{size:.1f}"))
    parts = [f"Cache: {root}"]
    if rows:
        parts.append(output.table(("target", "libraries", "damaged", "MiB"), rows))
    if not all(library.whole for library in libraries):
        parts.append("A damaged library is never loaded, and is built again when it is needed.")
    if tuning:
        notes = {name: f" is damaged: {reason}" for name, reason in damaged(tuning).items()}
        lines = [f"  {path.name}{notes.get(path.name, '')}" for path in tuning]
        parts.append("\n".join(["Tuning results:", *lines]))
    return "\n\n".join(parts)
