"""Small repairs, most of them of what keeps the forks from starting on a current stack."""

import math
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from megatron_kernels.distributed import devices
from megatron_kernels.errors import BuildError, MegatronKernelsError
from megatron_kernels.jit import torch_lock
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch, StandIn, importing

_IPEX = "intel_extension_for_pytorch"
_HELPER_TIMEOUT = 600  # seconds


def _plan_launcher(arguments: ModuleType) -> list[Edit]:
    def parse(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.distributed.is_initialized():
            devices.export_job()
        return original(*args, **kwargs)

    return [patching.wrap(arguments, "parse_args", parse)]


def _plan_no_deepspeed(training: ModuleType) -> list[Edit]:
    if not patching.contains(training, "if args.deepspeed: args.deepspeed_config_dict ="):
        return []
    get_args = training.get_args

    def get_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        vars(get_args()).setdefault("deepspeed_config_dict", None)  # the scripts read it regardless
        return original(*args, **kwargs)

    return [patching.wrap(training, "get_model", get_model)]


class _TorchWithoutScalarCopies(ModuleType):
    """torch, except that a scalar is filled in on the device: a copy would wait for its stream."""

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(torch, name)
        return value

    @staticmethod
    def tensor(data: Any, **options: Any) -> torch.Tensor:
        if isinstance(data, float):
            return torch.full((), data, **options)
        return torch.tensor(data, **options)


def _plan_scalar_copies(transformer: ModuleType) -> list[Edit]:
    if not patching.contains(transformer.ParallelTransformerLayer, "torch.tensor(0.0, device="):
        return []
    return [patching.replace(transformer, "torch", _TorchWithoutScalarCopies("torch"))]


def _unavailable(why: str, *functions: str) -> Mapping[str, object]:
    def refuse(function: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise MegatronKernelsError(f"{function} {why}")

    return {function: partial(refuse, function) for function in functions}


def _compression() -> Mapping[str, object]:
    return _unavailable(
        "is gone from this DeepSpeed; remove compression_training from the DeepSpeed config, "
        "or install an older DeepSpeed",
        "init_compression",
        "redundancy_clean",
    )


def _knn_monitor() -> Mapping[str, object]:
    return _unavailable(
        "needs torchvision; install it", "compute_feature_bank", "get_feature_bank", "knn_predict"
    )


def _fork_is_importing_ipex() -> bool:
    """True only between the fork's look at the device and its import of a norm.

    The stand-in must not be seen by anyone who would use it, as DeepSpeed and transformers do.
    """
    accelerators = sys.modules.get("deepspeed.accelerator.real_accelerator")
    accelerator = getattr(accelerators, "ds_accelerator", None)
    return (
        "megatron.model" in sys.modules
        and "megatron.model.rmsnorm" not in sys.modules
        and accelerator is not None
        and accelerator.device_name() == "xpu"
    )


def _withdraw_ipex(_: ModuleType) -> list[Edit]:
    if importing.is_supplied(_IPEX):
        del sys.modules[_IPEX]
    return []


def _plan_numpy_float(_: ModuleType) -> list[Edit]:
    import numpy

    path = Path(sys.modules["megatron"].__path__[0], "data", "indexed_dataset.py")
    used = path.is_file() and any(f"np.float{end}" in path.read_text("utf-8") for end in ",:)")
    return [Edit(numpy, "float", float)] if used and "float" not in vars(numpy) else []


def _plan_single_config(training: ModuleType) -> list[Edit]:
    if not patching.contains(training, "config=config", "args=args"):
        return []

    def initialize(original: Callable[..., Any], *positional: Any, **keywords: Any) -> Any:
        args = keywords.get("args")
        path = getattr(args, "deepspeed_config", None)
        if args is None or path is None or keywords.get("config") is None:
            return original(*positional, **keywords)
        args.deepspeed_config = None
        try:
            return original(*positional, **keywords)
        finally:
            args.deepspeed_config = path

    return [patching.wrap(training.deepspeed, "initialize", initialize)]


def _plan_extension_lock(cpp_extension: ModuleType) -> list[Edit]:
    baton = torch_lock.bounded_baton(cpp_extension)
    return [patching.replace(cpp_extension, "FileBaton", baton)] if baton else []


def _plan_dataset_helper(dataset_utils: ModuleType) -> list[Edit]:
    folder = Path(dataset_utils.__file__ or "").parent
    makefile = folder / "Makefile"
    text = makefile.read_text("utf-8") if makefile.is_file() else ""
    if "pybind11" not in text or "LIBEXT" not in text:
        return []
    return [patching.replace(dataset_utils, "compile_helper", partial(_make_helper, folder))]


def _make_helper(folder: Path) -> None:
    """Runs the fork's Makefile for this interpreter, with the pybind11 that torch ships."""
    includes = (sysconfig.get_path("include"), Path(torch.__file__).with_name("include"))
    flags = shlex.join(f"-I{path}" for path in includes).replace("$", "$$")
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    command = ["make", "-C", str(folder), f"CPPFLAGS={flags}", f"LIBEXT={suffix}"]
    try:
        subprocess.run(command, check=True, timeout=_HELPER_TIMEOUT)
    except (OSError, subprocess.SubprocessError) as error:
        if isinstance(error, FileNotFoundError) and (folder / f"helpers{suffix}").is_file():
            return  # built on a login node; this one has no make
        raise BuildError(
            f"the fork's dataset helper could not be built in {folder} ({error}). It needs make, "
            "a C++ compiler, Python's headers and a checkout that can be written to"
        ) from error


PATCHES = (
    Patch("launcher", "megatron.arguments", _plan_launcher),
    StandIn(
        "torch-six", "torch._six", lambda: {"inf": math.inf}, lambda: "megatron.mpu" in sys.modules
    ),
    Patch("numpy-float", "megatron.global_vars", _plan_numpy_float),
    StandIn("compression", "deepspeed.compression.compress", _compression),
    StandIn(
        "torchvision",
        "megatron.model.vision.knn_monitor",
        _knn_monitor,
        offered=lambda: not importing.exists("torchvision"),
        shadows=True,
    ),
    StandIn("ipex", _IPEX, dict, _fork_is_importing_ipex),
    Patch("ipex", "megatron.model.rmsnorm", _withdraw_ipex),
    Patch("single-config", "megatron.training", _plan_single_config),
    Patch("no-deepspeed", "megatron.training", _plan_no_deepspeed),
    Patch("scalar-copies", "megatron.model.transformer", _plan_scalar_copies),
    Patch("dataset-helper", "megatron.data.dataset_utils", _plan_dataset_helper),
    Patch("extension-lock", "torch.utils.cpp_extension", _plan_extension_lock, forks_only=False),
)
