#!/usr/bin/env python3
"""Compiles kernels for a GPU, with no GPU, and reports their registers, spills and loads.

It fails if a kernel for aligned rows spills or, on NVIDIA and AMD, if the compiler has split its
vector loads or stores into narrower ones.

    tools/kernel_resources.py --arch sm_90 gfx90a pvc --dtype bf16
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from megatron_kernels import settings
from megatron_kernels.backends import Backend, KernelSpec, Target, get_backend
from megatron_kernels.checks import cases
from megatron_kernels.cli import options
from megatron_kernels.cli.output import table
from megatron_kernels.errors import BuildError, MegatronKernelsError

BATCH = 48  # kernels in one source file, which share the time spent on the vendor's headers
STATISTICS = 6  # narrow accesses with a reason: a mean and rstd, in up to three copies of a loop
TIMEOUT = 1800  # seconds for a batch


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    wide_loads: bool = True
    narrow_accesses: int = 0  # loads and stores of 4 bytes or fewer


Compile = Callable[..., tuple[Path, str]]  # from flags to the output file and the messages
Report = Iterator[tuple[int, Usage]]  # by a kernel's number in its batch


def nvidia(compile_with: Compile) -> Report:
    output, log = compile_with("-cubin", "-Xptxas=-v", "--keep")
    code = dict(sections(next(output.parent.glob("*.ptx")).read_text(), r"\.entry "))
    for number, text in sections(log, r"Compiling entry function"):
        yield (
            number,
            Usage(
                field(r"Used (\d+) reg", text),
                field(
                    r"(\d+) bytes stack frame", text
                ),  # spills, and arrays that left the registers
                bool(re.search(r"ld\.global(\.nc)?\.(v4\.\w32|v2\.\w64)", code[number])),
                len(re.findall(r"(ld|st)\.global(\.nc)?\.\w(8|16|32)", code[number])),
            ),
        )


def amd(compile_with: Compile) -> Report:
    assembly, _ = compile_with("--cuda-device-only", "-S")
    for number, text in sections(assembly.read_text(), r"; -- Begin function"):
        yield (
            number,
            Usage(
                field(r"NumVgprs: (\d+)", text),
                field(r"ScratchSize: (\d+)", text),
                bool(re.search(r"global_load_(dwordx4|b128)", text))
                and "flat_load_dwordx4" not in text,
                len(
                    re.findall(
                        r"(global|flat)_(load|store)_(dword|[us]?short|[bu]32|[bu]16)\b", text
                    )
                ),
            ),
        )


def intel(compile_with: Compile) -> Report:
    # The compiler does not warn of spills, but describes each kernel in text inside the binary.
    library, _ = compile_with("-shared", "-fsycl-device-code-split=off")
    for number, text in sections(library.read_text("latin-1"), r"- name: +(?=\S+\s+\w+:\s)"):
        if "grf_count" in text:
            spilled = re.findall(r"(?:spill|private)_size: +(\d+)", text)
            yield number, Usage(field(r"grf_count: +(\d+)", text), sum(map(int, spilled)))


def sections(text: str, start: str) -> Iterator[tuple[int, str]]:
    for section in re.split(start, text)[1:]:
        if name := re.search(r"Numbered(\d+)", section.partition("\n")[0]):
            yield int(name[1]), section


def field(pattern: str, text: str) -> int:
    if match := re.search(pattern, text):
        return int(match[1])
    raise BuildError(f"the compiler's report has no {pattern!r}; has its format changed?")


def measure(backend: Backend, target: Target, specs: Sequence[KernelSpec]) -> list[Usage]:
    headers = dict.fromkeys([backend.launch_header, *(spec.header for spec in specs)])
    lines = [*(f'#include "{header}"' for header in headers), "namespace mk {"]
    for number, spec in enumerate(specs):
        lines.append(f"struct Numbered{number} : {spec.instance} {{}};")
        lines.append(f"static_assert(sizeof(Numbered{number}::Shared) <= {target.shared_bytes});")
        lines.append(f"template int launch_packed<Numbered{number}>(const void*);")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, f"kernels{backend.source_suffix}"), Path(folder, "output")
        source.write_text("\n".join([*lines, "}\n"]))

        def compile_with(*flags: str) -> tuple[Path, str]:
            done = subprocess.run(
                [*backend.compile_command(target), *flags, source, "-o", output],
                env={**os.environ, **backend.find_compiler(target).environment},
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=TIMEOUT,
            )
            if done.returncode:
                raise BuildError(f"compiling for {target.arch} failed:\n{done.stderr[-4000:]}")
            return output, done.stdout + done.stderr

        found = dict({"nvidia": nvidia, "amd": amd, "intel": intel}[target.vendor](compile_with))
    if len(found) != len(specs):
        hint = "; is ocloc installed?" if target.vendor == "intel" else ""
        raise BuildError(f"the compiler reported {len(found)} of {len(specs)} kernels{hint}")
    return [found[number] for number in range(len(specs))]


def fault(spec: KernelSpec, usage: Usage) -> str:
    if "-ragged-" in spec.label:
        return ""
    if usage.spilled_bytes:
        return "spills"
    small_mask = "-fp32-masked" in spec.label  # four keys to a vector, so four bytes of mask
    whole = usage.wide_loads and (small_mask or usage.narrow_accesses <= STATISTICS)
    return "" if whole else "narrow accesses"


def report(arch: str, args: argparse.Namespace) -> bool:
    backend = get_backend("cuda" if "sm" in arch else "hip" if "gfx" in arch else "sycl")
    (target,) = backend.build_targets([arch])
    dtypes = options.dtypes(args.dtype, list(cases.DTYPES))
    every = cases.every_kernel(
        options.workloads(args.ops), dtypes, target, options.widths(args.width)
    )
    chosen = [case for case in every if args.mixed or len(set(case.dtypes)) == 1]
    specs = cases.record(chosen, backend, target).specs(backend, target)
    specs = [spec for spec in specs if re.search(args.match, spec.label)]
    batches = [specs[start : start + BATCH] for start in range(0, len(specs), BATCH)]
    with ThreadPoolExecutor(settings.max_jobs()) as pool:
        usages = [
            u for batch in pool.map(lambda b: measure(backend, target, b), batches) for u in batch
        ]

    rows = [
        (s.label, *u[:2], u.narrow_accesses, fault(s, u))
        for s, u in zip(specs, usages, strict=True)
    ]
    faults = [row for row in rows if row[-1]]
    if shown := rows if args.all else faults:
        print(table(["kernel", "registers", "spilled bytes", "narrow", "fault"], shown))
    print(f"{target.arch}: {len(specs)} kernels compiled, {len(faults)} at fault", flush=True)
    return bool(specs) and not faults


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
    args = parser.parse_args()
    try:
        passed = [report(arch, args) for arch in args.arch]
    except MegatronKernelsError as error:
        sys.exit(str(error))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
