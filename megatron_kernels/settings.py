"""Environment variables, read as people type them.

Nothing is remembered here, and an empty value counts as unset.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_kernels.errors import SettingError

BACKEND = "MEGATRON_KERNELS_BACKEND"
CACHE = "MEGATRON_KERNELS_CACHE"
DEBUG = "MEGATRON_KERNELS_DEBUG"
NO_JIT = "MEGATRON_KERNELS_NO_JIT"
SANITIZE = "MEGATRON_KERNELS_SANITIZE"
SUB_GROUP = "MEGATRON_KERNELS_SUB_GROUP"
TIMEOUT = "MEGATRON_KERNELS_TIMEOUT"
TOOLCHAINS = "MEGATRON_KERNELS_TOOLCHAINS"

# What `info` shows and docs/reference.md describes: our variables, then other tools'.
NAMES = (
    *(BACKEND, CACHE, DEBUG, NO_JIT, SANITIZE, SUB_GROUP, TIMEOUT, TOOLCHAINS),
    *("MEGATRON_KERNELS_DISABLE", "MEGATRON_KERNELS_ENABLE", "MEGATRON_KERNELS_TRUST"),
    *("CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH", "HIP_CLANG_PATH", "CXX", "MAX_JOBS"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CCC_OVERRIDE_OPTIONS", "HIP_DEVICE_LIB_PATH"),
    *("ICPXCFG", "__INTEL_PRE_CFLAGS", "__INTEL_POST_CFLAGS"),
    *("TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH", "TORCH_XPU_ARCH_LIST"),
    *("XDG_CACHE_HOME", "XDG_DATA_HOME", "TMPDIR"),
)

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def choose(what: str, value: str, valid: Sequence[str]) -> str:
    """The member of `valid` that `value` spells, whatever its case, spaces and `_` for `-`."""
    spelled = value.strip().lower().replace("_", "-")
    if spelled not in valid:
        raise SettingError(f"{what} is {value!r}; valid values are {', '.join(valid)}")
    return spelled


def flag(name: str) -> bool:
    return choose(name, text(name) or "0", _YES + _NO) in _YES


def count(name: str, default: int) -> int:
    value = text(name)
    if not value:
        return default
    if not value.isdecimal() or int(value) < 1:
        raise SettingError(f"{name} is {value!r}; it must be a whole number, 1 or more")
    return int(value)


def path(name: str) -> Path | None:
    value = text(name)
    return _absolute(value, name) if value else None


def words(value: str) -> list[str]:
    """The items of a list separated by `;`, `,` or spaces, perhaps still in its quotes."""
    return re.findall(r"""[^\s;,"']+""", value)


def cache_folder() -> Path:
    return path(CACHE) or _xdg("XDG_CACHE_HOME", "~/.cache", CACHE) / "megatron_kernels"


def toolchains_folder() -> Path:
    """Where tools/install_toolchains.sh puts compilers."""
    if folder := path(TOOLCHAINS):
        return folder
    try:
        return _xdg("XDG_DATA_HOME", "~/.local/share", TOOLCHAINS) / "megatron_kernels/toolchains"
    except SettingError:  # a container's user may have no home, and a compiler elsewhere
        return Path("/nonexistent")


def max_jobs() -> int:
    # Under Slurm a rank may use only a few of the node's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count("MAX_JOBS", cores or 1)


def sub_group() -> int:
    return int(choose(SUB_GROUP, text(SUB_GROUP) or "16", ("16", "32")))


def timeout() -> int:
    """Seconds that a build, or a wait for another process's build, may go without progress."""
    return count(TIMEOUT, 300)


def debug() -> bool:
    if flag(DEBUG) and flag(NO_JIT):
        raise SettingError(f"{DEBUG} compiles every kernel anew, and {NO_JIT} none; unset one")
    return flag(DEBUG)


@contextlib.contextmanager
def ignoring(name: str) -> Iterator[None]:
    value = os.environ.pop(name, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[name] = value


def problems() -> list[str]:
    """Returns an error message for each bad setting that a job would read only when it compiles."""
    found = []
    for read in (lambda: flag(NO_JIT), lambda: flag(SANITIZE), debug, max_jobs, sub_group, timeout):
        try:
            read()
        except SettingError as error:
            found.append(str(error))
    return list(dict.fromkeys(found))


def _xdg(name: str, default: str, setting: str) -> Path:
    value = text(name)
    # The XDG specification says to ignore a relative path.
    return _absolute(value if value.startswith(("/", "~")) else default, setting)


def _absolute(value: str, setting: str) -> Path:
    expanded = os.path.expanduser(value)
    if expanded.startswith("~"):
        raise SettingError(f"{value} is in an unknown home folder; set {setting} to a full path")
    return Path(os.path.abspath(expanded))
