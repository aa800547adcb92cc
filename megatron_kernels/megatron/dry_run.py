"""Starts a training script and stops it once it has read its arguments, for `build --run`.

It gets no further than its tokenizer, so it needs no GPU and no other rank, and writes no log.
"""

import argparse
import math
import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import torch

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.patching import Edit, Patch

_SIZES = ("tensor-model-parallel", "pipeline-model-parallel", "ds-sequence-parallel")
_active = False


class _ArgumentsRead(BaseException):
    """Stops the script, carrying its arguments.

    It is no Exception, which the script might catch.
    """


def read_job(start_script: Callable[[], object]) -> Job:
    global _active
    _active = True
    try:
        start_script()
    except _ArgumentsRead as read:
        return Job(read.args[0], device=torch.device("cpu"), ahead=True)
    raise SettingError("the script ended without building a tokenizer; name a training script")


def check_script() -> None:
    """Raises SettingError if this is a dry run that the installed patches could not stop."""
    if _active and (not patching.fork_on_path() or "build" in patching.record.off):
        raise SettingError(
            "--run needs a script in a Megatron-DeepSpeed checkout, and the `build` patch. "
            "For any other job, give --ops, --dtype and --width"
        )


def _least_job() -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for size in _SIZES:
        parser.add_argument(f"--{size}-size", type=int, default=1)
    return math.prod(vars(parser.parse_known_args()[0]).values())


def _initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> NoReturn:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(_least_job()))
    original(*args, **kwargs | {"allow_no_cuda": True})
    raise SettingError("the script built no tokenizer; give it all the arguments of the job")


def _stop(original: Callable[..., Any], args: argparse.Namespace) -> NoReturn:
    original(args)  # which pads the vocabulary
    raise _ArgumentsRead(args)


def _print_arguments(original: Callable[..., Any], *args: Any) -> None:
    vars(args[-1])["log_path"] = None  # where TurkuNLP's fork would write them
    original(*args)


def _plan(function: str, wrapper: Callable[..., Any], module: ModuleType) -> list[Edit]:
    if not _active:
        return []
    if not hasattr(module, function):  # a warning would let the script go on and train
        raise SettingError(f"--run cannot stop this fork: {module.__name__} has no {function}")
    return [patching.wrap(module, function, wrapper)]


def _plan_log(module: ModuleType) -> list[Edit]:
    return _plan("_print_args", _print_arguments, module) if hasattr(module, "_print_args") else []


PATCHES = (
    Patch("build", "megatron.initialize", partial(_plan, "initialize_megatron", _initialize)),
    Patch("build", "megatron.arguments", _plan_log),
    Patch("build", "megatron.global_vars", partial(_plan, "_build_tokenizer", _stop)),
)
