"""What every backend offers, and the part of it that no vendor changes."""

import ctypes
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from megatron_kernels import jit, settings
from megatron_kernels.backends import environment
from megatron_kernels.errors import SettingError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the sources inside the package; a checkout has them beside it.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
# Read now, with the Python that packs their arguments: an upgrade may come while a job is running.
_SOURCES = jit.read_tree(CSRC)


@dataclass(frozen=True)
class KernelSpec:
    """One instance of a kernel template, which becomes one shared library."""

    label: str  # for people, and safe in a file name
    header: str  # by its path from csrc/
    instance: str  # the C++ type to export
    assertions: str = ""  # C++ that follows the export, and holds it to the arguments that we pack
    problem: str = field(default="", compare=False)  # what `build --kernel` calls it


@dataclass(frozen=True)
class Target:
    """A kind of GPU. Its limits follow from `arch`, so `build` needs no device to know them."""

    vendor: Literal["nvidia", "amd", "intel"]
    arch: str
    lanes: int
    shared_bytes: int  # the most that a block may have, opt-in included
    max_threads: int  # in a block
    max_grid_threads: int  # in one launch


class Backend:
    """A way to run the ops. Its defaults describe a CPU device with no compiler."""

    name: ClassVar[str]
    device_type: ClassVar[str] = "cpu"  # of the tensors that its kernels take
    compiled: ClassVar[bool] = True
    emulated: ClassVar[bool] = False

    launch_header: ClassVar[str]
    source_suffix: ClassVar[str] = ".cpp"
    include_path: ClassVar[tuple[str, ...]] = (".",)
    link_flags: ClassVar[tuple[str, ...]] = ("-shared",)
    line_info_flags: ClassVar[tuple[str, ...]] = ("-gline-tables-only",)
    option_variables: ClassVar[tuple[str, ...]] = ()  # see environment.py
    arch_setting: ClassVar[str] = ""  # the variable that lists architectures for torch
    arch_example: ClassVar[str] = ""
    launch_remedies: ClassVar[Mapping[str, str]] = {}  # by a pattern in the runtime's message

    def __init__(self, csrc: Path = CSRC) -> None:
        self._headers = jit.Headers(csrc, self.include_path, _SOURCES if csrc == CSRC else None)
        self._targets: dict[torch.device, Target] = {}
        self._libraries: dict[tuple[KernelSpec, Target], ctypes.CDLL] = {}

    def __repr__(self) -> str:
        return f"<{self.name} backend>"

    # What a vendor supplies.

    def devices(self) -> list[torch.device]:
        """The visible devices that this backend can serve."""
        return [torch.device("cpu")]

    def device_name(self, device: torch.device) -> str:
        return device.type.upper()

    def device_arch(self, device: torch.device) -> str:
        raise self._compiles_nothing()

    def targets_named(self, arch: str) -> list[Target]:
        """The targets that an architecture's name stands for, in any of its usual spellings."""
        raise self._compiles_nothing()

    def find_compiler(self, target: Target) -> jit.Compiler:
        """Finds the compiler without a subprocess, or raises BuildError with how to get one."""
        raise self._compiles_nothing()

    def check_compiler(self, compiler: jit.Compiler) -> None:
        """Raises BuildError if this compiler's output could not be used in this process."""

    def flags(self, target: Target) -> list[str]:
        """Returns the compiler flags that are the same on every machine."""
        raise self._compiles_nothing()

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that are set and add compiler options."""
        return environment.values(self.option_variables)

    def runtime_version(self) -> str:
        """Returns the version of torch's vendor runtime, which is part of each cache key."""
        return ""

    def prepare_runtime(self) -> None:
        """Makes this process ready to load a library."""

    def stream(self, device: torch.device) -> int:
        """The raw handle of torch's current stream on `device`."""
        return 0

    def device_guard(self, device: torch.device) -> AbstractContextManager[Any] | None:
        """A context that makes `device` current, or None if it already is."""
        return None

    # What every backend builds from those methods.

    def target(self, device: torch.device) -> Target:
        target = self._targets.get(device)
        if target is None:
            (target,) = self.targets_named(self.device_arch(device))
            # A bare "cuda" means whichever device is current.
            if device.index is not None or device.type == "cpu":
                self._targets[device] = target
        return target

    def build_targets(self, archs: Sequence[str] = ()) -> list[Target]:
        """Targets to build ahead of time: `archs`, else torch's setting, else the visible GPUs."""
        names = settings.words(" ".join(archs) or settings.text(self.arch_setting))
        targets = []
        for name in [name.lower() for name in names] or ["native"]:
            if name != "native":
                targets += self.targets_named(name)
            elif devices := self.devices():
                targets += map(self.target, devices)
            else:
                raise SettingError(
                    f"no GPU for the {self.name} backend is visible, so name the one to build "
                    f"for: pass --arch {self.arch_example}, or set {self.arch_setting}"
                )
        return list(dict.fromkeys(targets))

    def source(self, spec: KernelSpec) -> str:
        return (
            f'#include "{self.launch_header}"\n'
            f'#include "{spec.header}"\n'
            f"MK_EXPORT_KERNEL({spec.instance})\n"
            f"{spec.assertions}"
        )

    def compile_command(self, target: Target) -> list[str]:
        """The compiler, flags and include path, with no input, output or link flag."""
        return [
            *self.find_compiler(target).command,
            *self._recipe(target).flags,
            *self._headers.include_flags(self._headers.root),
        ]

    def build(
        self, specs: Sequence[KernelSpec], target: Target, progress: jit.Progress | None = None
    ) -> list[Path]:
        """Returns each spec's library file, compiling in parallel those not in the cache."""
        return jit.build(self._recipe(target), list(map(self._jit_source, specs)), progress)

    def load(self, spec: KernelSpec, target: Target) -> ctypes.CDLL:
        library = self._libraries.get((spec, target))
        if library is None:
            self.prepare_runtime()
            library = jit.load(self._recipe(target), self._jit_source(spec))
            # Racing threads all keep the first. A mutex here could be forked while it is held.
            library = self._libraries.setdefault((spec, target), library)
        return library

    def explain_launch_error(self, text: str) -> str:
        for pattern, remedy in self.launch_remedies.items():
            if re.search(pattern, text, re.IGNORECASE):
                return f"{text.rstrip('. ')}. {remedy}"
        return text

    def _jit_source(self, spec: KernelSpec) -> jit.Source:
        return jit.Source(spec.label, self.source(spec), spec.problem)

    def _recipe(self, target: Target) -> jit.Recipe:
        line_info = self.line_info_flags if settings.debug() else ()
        variables = self.variables()
        # The shell that builds may lack what a job's script has set.
        in_key = variables | environment.values([settings.SUB_GROUP, settings.SANITIZE])
        build_command = [
            *(f"{name}={shlex.quote(value)}" for name, value in in_key.items()),
            f"megatron-kernels build --backend {self.name} --arch {target.arch} --kernel",
        ]
        return jit.Recipe(
            target=f"{self.name}-{target.arch}",
            headers=self._headers,
            suffix=self.source_suffix,
            flags=(*self.flags(target), *line_info, "-std=c++17", f"-DMK_LANES={target.lanes}"),
            link_flags=self.link_flags,
            find_compiler=lambda: self.find_compiler(target),
            check_compiler=self.check_compiler,
            runtime=self.runtime_version(),
            variables=variables,
            hidden_variables=environment.HIDDEN,
            build_command=" ".join(build_command),
        )

    def _compiles_nothing(self) -> SettingError:
        return SettingError(f"the {self.name} backend compiles nothing; choose another backend")


class TorchBackend(Backend):
    """The backend that runs each op's plain formula, on any device."""

    name = "torch"
    compiled = False
