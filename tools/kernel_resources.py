#!/usr/bin/env python3
"""Compiles kernels for a GPU, with no GPU, and checks their machine code.

A kernel for aligned rows fails if it spills or, on NVIDIA and AMD, if the compiler has split its
vector accesses. On sm_90 and gfx90a, one in bf16 also fails if it waits before its row's loads are
all issued, or has fewer resident warps than resident_warps.json records.

    tools/kernel_resources.py --arch sm_90 gfx90a pvc --dtype bf16
"""

import argparse
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine_code import Usage, measure

from megatron_kernels import settings
from megatron_kernels.backends import get_backend
from megatron_kernels.checks import cases
from megatron_kernels.cli import options
from megatron_kernels.cli.output import table
from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.runtime.prebuild import Request

BATCH = 48  # kernels in one source file, which share the time spent on the vendor's headers
STATISTICS = 6  # narrow accesses with a reason: a mean and rstd, in up to three copies of a loop
MERGED_STATISTICS = 9  # three read and three written, the loss, the logsumexp, the target's logit
LIST_ENTRIES = 8  # of a token's list of rows, read at once
RECORD = Path(__file__).with_name("resident_warps.json")  # by architecture and tuning problem
TUNED_ARCHS = ("sm_90", "gfx90a")

# By table: the vectors that a kernel reads for each that a thread holds, where that is not one.
INPUTS = {
    "softmax_backward": 2,
    "causal_softmax_backward": 2,
    "softmax_dropout_backward": 2,
    "add_norm": 2,
    "norm_backward": 2,
    "norm_backward_from_output": 2,
    "add_norm_backward": 2,
    "add_norm_backward_from_output": 2,
    "two_inputs": 2,
    "inputs_with_sums": 2,
    "rotary": 6,
    "weighted_gate_backward": 3,
    "collect": 4,
    "collect_backward": 2,
    "qkv": 6,
    "qkv_backward": 7,
}


ONE_PASS = {"rotary", "weighted_gate_backward", "collect_backward"}  # of the streamed tables
BY_ELEMENT = {"redo", "places"}  # the tables of kernels that move next to nothing


def table_of(request: Request) -> str:
    return request.problem.split("/")[1]


def is_tuned(request: Request) -> bool:
    other_rows = re.search("-(fp16|fp32|ragged)", request.spec.label)
    return (
        request.target.arch in TUNED_ARCHS
        and not other_rows
        and table_of(request) not in BY_ELEMENT
    )


def row_loads(request: Request) -> int:
    """The 16-byte loads that a thread should have in flight together."""
    schedule, table_name = request.schedules[0], table_of(request)
    if schedule.tier == "streamed" and table_name not in ONE_PASS:
        return schedule.vectors  # a pass may read only one of the tensors
    return schedule.vectors * INPUTS.get(table_name, 1)


def fault(request: Request, usage: Usage, recorded_warps: dict[str, int]) -> str:
    label = request.spec.label
    if "-ragged-" in label:
        return ""
    if usage.spilled_bytes:
        return "spills"
    if table_of(request) in BY_ELEMENT:
        return ""
    small_mask = "-fp32-masked" in label  # four keys to a vector, so four bytes of mask
    allowed = MERGED_STATISTICS if "-extended" in label else STATISTICS
    allowed += LIST_ENTRIES if "_tokens" in label else 0
    if not usage.wide_loads or (usage.narrow_accesses > allowed and not small_mask):
        return "narrow accesses"
    if not is_tuned(request):
        return ""
    if usage.loads_in_flight < row_loads(request):
        return f"waits after {usage.loads_in_flight} of its row's {row_loads(request)} loads"
    # A new gated activation is held to the count of the costliest one.
    costliest = re.sub(r"-\w+-gated-", "-GeluErf-gated-", request.problem)
    recorded = recorded_warps.get(request.problem) or recorded_warps.get(costliest)
    if recorded is None:
        return "is new: run with --record"
    if usage.warps < recorded:
        return f"had {recorded} warps: mend it, or run with --record"
    return ""


def chosen_kernels(arch: str, args: argparse.Namespace) -> list[Request]:
    backend = get_backend("cuda" if "sm" in arch else "hip" if "gfx" in arch else "sycl")
    (target,) = backend.build_targets([arch])
    dtypes = options.dtypes(args.dtype, list(cases.DTYPES))
    every = cases.every_kernel(
        options.workloads(args.ops), dtypes, target, options.widths(args.width)
    )
    chosen = [case for case in every if args.mixed or len(set(case.dtypes)) == 1]
    requests = cases.record(chosen, backend, target).requests
    return [request for request in requests if re.search(args.match, request.spec.label)]


def report(arch: str, args: argparse.Namespace) -> bool:
    requests = chosen_kernels(arch, args)
    if not requests:
        raise MegatronKernelsError(f"no kernel for {arch} matches {args.match!r}")
    backend, target = requests[0].backend, requests[0].target
    specs = list(dict.fromkeys(request.spec for request in requests))
    batches = [specs[start : start + BATCH] for start in range(0, len(specs), BATCH)]
    with ThreadPoolExecutor(settings.max_jobs()) as pool:
        measured = pool.map(lambda batch: measure(backend, target, batch), batches)
        usages = dict(zip(specs, (usage for batch in measured for usage in batch), strict=True))

    record = json.loads(RECORD.read_text())
    if args.record and target.arch in TUNED_ARCHS:
        record[target.arch] |= {r.problem: usages[r.spec].warps for r in requests if is_tuned(r)}
        RECORD.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")

    rows = []
    for request in requests:
        usage = usages[request.spec]
        counts = (usage.registers, usage.spilled_bytes, usage.warps, usage.loads_in_flight)
        found = fault(request, usage, record.get(target.arch, {}))
        rows.append((request.spec.label, *counts, usage.narrow_accesses, found))
    rows = list(dict.fromkeys(rows))
    faults = [row for row in rows if row[-1]]
    if shown := rows if args.all else faults:
        headings = ["kernel", "registers", "spilled bytes", "warps", "loads", "narrow", "fault"]
        print(table(headings, shown))
    print(f"{target.arch}: {len(specs)} kernels compiled, {len(faults)} at fault", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--arch", nargs="+", required=True)
    for flag in ("--ops", "--dtype", "--width"):
        options.add_list(parser, flag, "as for `megatron-kernels build`")
    parser.add_argument("--mixed", action="store_true", help="also the kernels that mix dtypes")
    parser.add_argument("--match", default="", help="only kernels whose label has this pattern")
    parser.add_argument("--all", action="store_true", help="list every kernel, not only faults")
    parser.add_argument("--record", action="store_true", help=f"write the warps to {RECORD.name}")
    args = parser.parse_args()
    try:
        passed = [report(arch, args) for arch in args.arch]
    except MegatronKernelsError as error:
        sys.exit(str(error))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
