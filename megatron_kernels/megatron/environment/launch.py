"""What every fork needs in order to start: its rank and size, and its compiled dataset helper."""

import importlib
import shlex
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.distributed import devices
from megatron_kernels.errors import BuildError
from megatron_kernels.jit import torch_lock
from megatron_kernels.megatron.patching import Function, Patch, Plan, StandIn

_HELPER = "megatron.data.helpers"
_HELPER_TIMEOUT = 600  # seconds


def parse_in_job(theirs: Function, *args: Any, **kwargs: Any) -> Any:
    if not torch.distributed.is_initialized():
        devices.export_job()
    return theirs(*args, **kwargs)


def _plan_extension_lock(plan: Plan, cpp_extension: ModuleType) -> None:
    if baton := torch_lock.bounded_baton(cpp_extension):
        plan.replace(cpp_extension, "FileBaton", baton)


def _plan_dataset_helper(plan: Plan, dataset_utils: ModuleType) -> None:
    folder = Path(dataset_utils.__file__ or "").parent
    makefile = folder / "Makefile"
    text = makefile.read_text("utf-8") if makefile.is_file() else ""
    if "pybind11" in text and "LIBEXT" in text:
        plan.replace(dataset_utils, "compile_helper", partial(make_helper, folder))


def make_helper(folder: Path, name: str = "helpers") -> None:
    """Runs the fork's Makefile for this interpreter, with the pybind11 that torch ships."""
    includes = (sysconfig.get_path("include"), Path(torch.__file__).with_name("include"))
    flags = shlex.join(f"-I{path}" for path in includes).replace("$", "$$")
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    command = ["make", "-C", str(folder), f"CPPFLAGS={flags}", f"LIBEXT={suffix}"]
    try:
        subprocess.run(command, check=True, timeout=_HELPER_TIMEOUT)
    except (OSError, subprocess.SubprocessError) as error:
        if isinstance(error, FileNotFoundError) and (folder / f"{name}{suffix}").is_file():
            return  # built on a login node; this one has no make
        raise BuildError(
            f"the fork's dataset helper could not be built in {folder} ({error}). It needs make, "
            "a C++ compiler, Python's headers and a checkout that can be written to"
        ) from error


def _dataset_is_being_imported() -> bool:
    """Returns whether the fork's gpt_dataset module is in the middle of its import.

    argonne-lcf's imports the helper then, though it is built only after `initialize_megatron`.
    """
    module = sys.modules.get("megatron.data.gpt_dataset")
    return module is not None and not hasattr(module, "GPTDataset")


def _from_built_helper(name: str) -> Any:
    if not name.startswith("build_"):
        raise AttributeError(name)
    if "__getattr__" in vars(sys.modules[_HELPER]):
        del sys.modules[_HELPER]
        importlib.invalidate_caches()
    return getattr(importlib.import_module(_HELPER), name)


PATCHES = (
    Patch("dataset-helper", "megatron.data.dataset_utils", _plan_dataset_helper),
    StandIn(
        "dataset-helper",
        _HELPER,
        lambda _: {"__getattr__": _from_built_helper},
        _dataset_is_being_imported,
    ),
    Patch("extension-lock", "torch.utils.cpp_extension", _plan_extension_lock),
)
