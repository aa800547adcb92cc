#!/usr/bin/env python3
"""Records the fingerprints of the code that patches may replace.

    tools/known_code.py forks/* --add megatron.model.rmsnorm:RMSNorm.forward

Each folder holds a `megatron/` or a `deepspeed/`, and is named for its fork or version. The table
only grows. A fingerprint says that the patch computes what that code does, so read the code first.
"""

import argparse
import hashlib
import json
from pathlib import Path

from megatron_kernels.megatron.patching.fingerprints import fingerprint
from megatron_kernels.megatron.patching.guards import KNOWN_CODE, known


def checksum(code: dict[str, dict[str, str]]) -> str:
    """Returns a hash of the table, by which tests without a real fork notice a damaged entry."""
    return hashlib.sha256(json.dumps(code, sort_keys=True).encode()).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkouts", nargs="+", type=Path)
    parser.add_argument(
        "--add",
        nargs="+",
        default=[],
        metavar="MODULE:NAME",
        help="the code to record (default: all in the table)",
    )
    args = parser.parse_args()
    for checkout in args.checkouts:
        if not any((checkout / package).is_dir() for package in ("megatron", "deepspeed")):
            parser.error(f"{checkout} has no megatron/ and no deepspeed/; name a checkout")
    for key in args.add or known:
        module, _, name = key.partition(":")
        versions = known.setdefault(key, {})
        for checkout in args.checkouts:
            if found := fingerprint([checkout / module.partition(".")[0]], module, name):
                if found not in versions:
                    print(f"new: {key} of {checkout.name}")
                owners = {*versions.get(found, "").split(), checkout.name}
                versions[found] = " ".join(sorted(owners))
        if not versions:
            parser.error(f"none of the checkouts has {key}")
    table = {"checksum": checksum(known), "code": known}
    KNOWN_CODE.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
