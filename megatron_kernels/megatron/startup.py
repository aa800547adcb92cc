"""The fork's start: our build in place of its own, and the moments at which we report."""

import atexit
import builtins
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron_kernels.megatron import forks, patching, prebuild, summary
from megatron_kernels.megatron.job import Job, Kind
from megatron_kernels.megatron.patching import Edit, Patch, record

_OBSOLETE_WARNING = "constraints for invoking optimized fused softmax"
_ABORT = "abort_on_unmet_fused_kernel_constraints"


def _print_unless_obsolete(*values: Any, **options: Any) -> None:
    if not any(_OBSOLETE_WARNING in str(value) for value in values):
        builtins.print(*values, **options)


def _plan_no_limits(initialize: ModuleType) -> list[Edit]:
    """The fork would warn, or exit, over limits on the shape that no longer exist."""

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


def _after_get_model(training: ModuleType, act: Callable[[Job, list[Any]], None]) -> Edit:
    def get_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        chunks = original(*args, **kwargs)
        act(Job(training.get_args(), Kind.of(chunks)), chunks)
        return chunks

    return patching.wrap(training, "get_model", get_model)


def _plan_summary(training: ModuleType) -> list[Edit]:
    speaks_for_its_stage: list[bool] = []

    def announce(job: Job, chunks: list[Any]) -> None:
        summary.models.update(chunks)
        if speaks_for_its_stage:  # this is a second model, such as a teacher
            return
        mpu = training.mpu
        ranks = mpu.get_data_parallel_rank(), mpu.get_tensor_model_parallel_rank()
        speaks_for_its_stage.append(ranks == (0, 0))
        text = summary.of_job(job)
        if patching.is_first_rank():
            print(text, flush=True)

    def say_what_was_left() -> None:
        if all(speaks_for_its_stage) and (text := summary.of_what_was_left()):
            print(text, flush=True)

    def train_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            say_what_was_left()

    atexit.register(say_what_was_left)  # for a script that only evaluates or generates
    return [_after_get_model(training, announce), patching.wrap(training, "train_step", train_step)]


def _plan_core_summary(parallel_state: ModuleType) -> list[Edit]:
    if patching.fork_on_path():
        return []

    def say_what_was_left() -> None:
        if text := summary.of_what_was_left():
            print(text, flush=True)

    def initialize(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if patching.is_first_rank():
            print(summary.of_job(None), flush=True)
            atexit.register(say_what_was_left)

    return [patching.wrap(parallel_state, "initialize_model_parallel", initialize)]


def _warn_if_unknown(_: ModuleType) -> list[Edit]:
    """It warns on import, since such a checkout may never reach the summary."""
    if text := forks.unknown_checkout():
        patching.warn(text)
    return []


def _builds_nothing(args: Any) -> None:
    """Takes the place of the fork's build. Ours waits for the model, which tells what it needs."""


PATCHES = (
    Patch(
        "build", "megatron.fused_kernels", lambda m: [patching.replace(m, "load", _builds_nothing)]
    ),
    Patch("startup", "megatron.initialize", _plan_no_limits),
    Patch("startup", "megatron.training", _plan_summary),
    Patch(
        "build",
        "megatron.training",
        lambda module: [_after_get_model(module, lambda job, _: prebuild.build(job))],
    ),
    Patch("startup", "megatron.core.parallel_state", _plan_core_summary, forks_only=False),
    *(
        Patch("startup", module, _warn_if_unknown, forks_only=False)
        for module in ("megatron", "megatron.core", "megatron.legacy", "megatron.training")
    ),
)
