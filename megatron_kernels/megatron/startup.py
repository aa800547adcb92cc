"""The fork's start: our build in place of its own, and the moments at which we report."""

import builtins
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron_kernels.megatron import forks, patching, prebuild, startup_check, summary
from megatron_kernels.megatron.job import Job, Kind
from megatron_kernels.megatron.patching import Edit, Patch, record
from megatron_kernels.megatron.patching.patches import is_first_rank

CORE_TRAINING = "megatron.training.training"
_STATE = "megatron.core.parallel_state"
OBSOLETE_WARNING = "constraints for invoking optimized fused softmax"
_ABORT = "abort_on_unmet_fused_kernel_constraints"


def _print_unless_obsolete(*values: Any, **options: Any) -> None:
    if not any(OBSOLETE_WARNING in str(value) for value in values):
        builtins.print(*values, **options)


def _plan_no_limits(initialize: ModuleType) -> list[Edit]:
    """Keeps the fork from warning or exiting over shape limits that our softmax does not have."""

    def compile_dependencies(original: Callable[[], None]) -> None:
        args = vars(initialize.get_args())
        running = record.applied - record.refused.keys()
        if not ("sdpa" in running or ("softmax" in running and args["masked_softmax_fusion"])):
            return original()
        aborts = {_ABORT: args[_ABORT]} if _ABORT in args else {}
        args.update(dict.fromkeys(aborts, False))
        vars(initialize)["print"] = _print_unless_obsolete
        try:
            original()
        finally:
            del vars(initialize)["print"]
            args.update(aborts)

    return [patching.wrap(initialize, "_compile_dependencies", compile_dependencies)]


def _get_model(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    chunks, training = theirs(*args, **kwargs), sys.modules["megatron.training"]
    prepare(Job(training.get_args(), Kind.of(chunks)), chunks, training.mpu)
    return chunks


def prepare(job: Job, chunks: list[Any], mpu: ModuleType) -> None:
    """Prints the summary, then builds and checks the kernels. The model tells which they are."""
    if "startup" in record.applied:
        # The stages of a pipeline have different modules, so one rank speaks for each.
        speaks = mpu.get_data_parallel_rank() == mpu.get_tensor_model_parallel_rank() == 0
        summary.announce(job, chunks, speaks)
    if "build" in record.applied:
        prebuild.build(job)
    if startup_check.NAME in record.applied:
        startup_check.check(job)


def skip(*_: Any) -> None:
    """Takes the place of the fork's build of its own kernels."""


def train_step(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return theirs(*args, **kwargs)
    finally:
        summary.say_what_was_left()


def _initialize_core(theirs: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    theirs(*args, **kwargs)
    if CORE_TRAINING not in sys.modules:  # which prints one for its model
        summary.announce(None, [], is_first_rank())


def _warn_if_unknown(_: ModuleType) -> list[Edit]:
    """Warns of an unknown checkout on import, since it may never reach the summary."""
    if text := forks.unknown_checkout():
        patching.warn(text)
    return []


PATCHES = (
    Patch.wrapping("build", "megatron.fused_kernels", "load", skip),
    Patch.wrapping("build", "megatron.training", "get_model", _get_model),
    Patch.wrapping(startup_check.NAME, "megatron.training", "get_model", _get_model),
    Patch.wrapping("startup", "megatron.training", "get_model", _get_model),
    Patch.wrapping("startup", "megatron.training", "train_step", train_step),
    Patch("startup", "megatron.initialize", _plan_no_limits),
    Patch.wrapping("startup", _STATE, "initialize_model_parallel", _initialize_core, where="core"),
    *(
        Patch("startup", module, _warn_if_unknown, where="anywhere")
        for module in ("megatron", "megatron.core", "megatron.legacy", "megatron.training")
    ),
)
