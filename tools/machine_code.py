"""Compiles kernels with a vendor's compiler, and counts what their machine code uses.

Loads are counted from top to bottom, as if no branch were taken. That is the path of a full row.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_kernels.backends import Backend, KernelSpec, Target
from megatron_kernels.errors import BuildError

TIMEOUT = 1800  # seconds for a batch

_SM_90_WARPS = 64  # on a multiprocessor, as are the next three
_SM_90_BLOCKS = 32
_SM_90_SHARED_BYTES = 228 * 1024  # of which each block uses 1 KiB beyond its own
_SM_90_REGISTERS = 65536
_GFX90A_SHARED_BYTES = 64 * 1024  # on a compute unit
_QUARTERS = 4  # of a multiprocessor or compute unit, each with its own registers


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int
    wide_loads: bool = True
    narrow_accesses: int = 0  # loads and stores of 4 bytes or fewer
    warps: int = 0  # resident on a multiprocessor; counted for sm_90 and gfx90a only
    loads_in_flight: int = 0  # of 16 bytes, that a thread issues before it waits for one


class Numbered(NamedTuple):
    """The facts about a kernel that are encoded in its mangled name."""

    number: int  # in its batch
    threads: int
    shared_bytes: int
    persistent: int  # it has column sums


Compile = Callable[..., tuple[Path, str]]  # from flags to the output file and the messages
Report = Iterator[tuple[int, Usage]]  # by a kernel's number in its batch


def nvidia(target: Target, compile_with: Compile) -> Report:
    output, log = compile_with("-cubin", "-Xptxas=-v", "--keep")
    ptx = dict(sections(next(output.parent.glob("*.ptx")).read_text(), r"\.entry "))
    sass = dict(sections(disassemble(output), r"\n\.text\."))
    for kernel, text in sections(log, r"Compiling entry function"):
        registers = field(r"Used (\d+) reg", text)
        usage = Usage(
            registers,
            field(r"(\d+) bytes stack frame", text),  # spills, and arrays that left the registers
            bool(re.search(r"ld\.global(\.nc)?\.(v4\.\w32|v2\.\w64)", ptx[kernel])),
            len(re.findall(r"(ld|st)\.global(\.nc)?\.\w(8|16|32)", ptx[kernel])),
            warps_on_sm_90(kernel, registers) if target.arch == "sm_90" else 0,
            row_burst(kernel, sass_bursts(sass[kernel])),
        )
        yield kernel.number, usage


def amd(target: Target, compile_with: Compile) -> Report:
    assembly, _ = compile_with("--cuda-device-only", "-S")
    narrow = r"(global|flat)_(load|store)_(dword|[us]?short|[bu]32|[bu]16)\b"
    for kernel, text in sections(assembly.read_text(), r"; -- Begin function"):
        occupancy = field(r"Occupancy: (\d+)", text)
        usage = Usage(
            field(r"NumVgprs: (\d+)", text),
            field(r"ScratchSize: (\d+)", text),
            bool(re.search(r"global_load_(dwordx4|b128)", text))
            and "flat_load_dwordx4" not in text,
            len(re.findall(narrow, text)),
            warps_on_gfx90a(kernel, occupancy) if target.arch == "gfx90a" else 0,
            row_burst(kernel, gcn_bursts(text)),
        )
        yield kernel.number, usage


def intel(target: Target, compile_with: Compile) -> Report:
    # The compiler does not warn of spills, but describes each kernel in text inside the binary.
    library, _ = compile_with("-shared", "-fsycl-device-code-split=off")
    for kernel, text in sections(library.read_text("latin-1"), r"- name: +(?=\S+\s+\w+:\s)"):
        if "grf_count" in text:
            spilled = re.findall(r"(?:spill|private)_size: +(\d+)", text)
            yield kernel.number, Usage(field(r"grf_count: +(\d+)", text), sum(map(int, spilled)))


def sections(text: str, start: str) -> Iterator[tuple[Numbered, str]]:
    for section in re.split(start, text)[1:]:
        if name := re.search(r"NumberedI((?:Li\d+E){4})", section.partition("\n")[0]):
            yield Numbered(*map(int, re.findall(r"\d+", name[1]))), section


def disassemble(cubin: Path) -> str:
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations or [] if wheels else []
    programs = [path for folder in folders for path in Path(folder).glob("*/bin/nvdisasm")]
    program = programs[0] if programs else shutil.which("nvdisasm")
    if not program:
        raise BuildError("there is no nvdisasm; run `pip install nvidia-cuda-nvdisasm`")
    done = subprocess.run([program, "-c", cubin], capture_output=True, text=True, timeout=TIMEOUT)
    if done.returncode:
        raise BuildError(f"{program} failed; is it older than nvcc?\n{done.stderr[-4000:]}")
    return done.stdout


def field(pattern: str, text: str) -> int:
    if match := re.search(pattern, text):
        return int(match[1])
    raise BuildError(f"the compiler's report has no {pattern!r}; has its format changed?")


def measure(backend: Backend, target: Target, specs: Sequence[KernelSpec]) -> list[Usage]:
    headers = dict.fromkeys([backend.launch_header, *(spec.header for spec in specs)])
    lines = [*(f'#include "{header}"' for header in headers), "namespace mk {"]
    lines.append("template <int, int, int, int, class K> struct Numbered : K {};")
    for number, spec in enumerate(specs):
        name = f"Kernel{number}"
        shared, persistent = f"sizeof({name}::Shared)", f"!std::is_void_v<{name}::Finish>"
        numbered = f"Numbered<{number}, {name}::block_threads, {shared}, {persistent}, {name}>"
        lines.append(f"using {name} = {spec.instance};")
        lines.append(f"static_assert({shared} <= {target.shared_bytes});")
        lines.append(f"template int launch_packed<{numbered}>(const void*);")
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

        read = {"nvidia": nvidia, "amd": amd, "intel": intel}[target.vendor]
        found = dict(read(target, compile_with))
    if len(found) != len(specs):
        hint = "; is ocloc installed?" if target.vendor == "intel" else ""
        raise BuildError(f"the compiler reported {len(found)} of {len(specs)} kernels{hint}")
    return [found[number] for number in range(len(specs))]


def warps_on_sm_90(kernel: Numbered, registers: int) -> int:
    granted = -(-registers // 8) * 8
    room = _QUARTERS * (_SM_90_REGISTERS // _QUARTERS // (32 * granted))
    each = kernel.threads // 32
    by_shared = _SM_90_SHARED_BYTES // (kernel.shared_bytes + 1024)
    return each * min(min(room, _SM_90_WARPS) // each, by_shared, _SM_90_BLOCKS)


def warps_on_gfx90a(kernel: Numbered, occupancy: int) -> int:
    """Returns how many waves of this kernel are resident on a compute unit.

    `occupancy` is the compiler's count for a quarter, which cannot see our dynamic LDS.
    """
    each = kernel.threads // 64
    return each * min(_QUARTERS * occupancy // each, _GFX90A_SHARED_BYTES // kernel.shared_bytes)


def row_burst(kernel: Numbered, bursts: list[int]) -> int:
    """Returns the size of the burst that loads the row: the first, or if persistent the largest.

    A persistent kernel loads its parameters before its row.
    """
    return max(bursts if kernel.persistent else bursts[:1], default=0)


def sass_bursts(code: str) -> list[int]:
    """How many 16-byte loads are issued before each wait for one, in nvdisasm's text."""
    bursts = [0]
    awaited: set[int] = set()  # the registers that this burst will fill
    for operation, operands in re.findall(r"\*/ +(?:@\S+ +)?([A-Z][\w.]*)([^;\n]*);", code):
        destination, _, sources = operands.partition(",")
        if awaited & {int(number) for number in re.findall(r"\bR(\d+)", sources)}:
            bursts.append(0)
            awaited.clear()
        if operation.startswith("LDG") and ".128" in operation:
            first = int(destination.strip().removeprefix("R"))
            awaited.update(range(first, first + 4))
            bursts[-1] += 1
    return [burst for burst in bursts if burst]


def gcn_bursts(code: str) -> list[int]:
    """Counts the 16-byte loads that are issued before each wait for one, in AMD's assembly.

    There `vmcnt(n)` waits for all but the last n accesses.
    """
    bursts = [0]
    accesses: list[bool] = []  # since the last burst ended: whether each is a 16-byte load
    for operation, operands in re.findall(r"^\t([a-z]\w+)(.*)", code, re.MULTILINE):
        if operation.startswith(("global_", "flat_")):
            accesses.append(operation.endswith(("load_dwordx4", "load_b128")))
            bursts[-1] += accesses[-1]
        left = re.search(r"vmcnt\((\d+)\)", operands)
        if left and any(accesses[: max(0, len(accesses) - int(left[1]))]):
            bursts.append(0)
            accesses.clear()
    return [burst for burst in bursts if burst]
