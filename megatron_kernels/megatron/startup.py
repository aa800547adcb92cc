"""The fork's start: our build in place of its own, and a summary of what the run will use."""

import builtins
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from megatron_kernels import backends
from megatron_kernels.distributed import devices
from megatron_kernels.megatron import fixes, forks, patching, prebuild
from megatron_kernels.megatron.fixes import positions
from megatron_kernels.megatron.fusions import FUSIONS, flash, sdpa, softmax
from megatron_kernels.megatron.fusions.fusion import Run
from megatron_kernels.megatron.patching import Edit, Patch, record
from megatron_kernels.megatron.stand_ins import extensions

_OBSOLETE_WARNING = "constraints for invoking optimized fused softmax"
_ABORT = "abort_on_unmet_fused_kernel_constraints"
_CORE_SWITCHES = (
    "softmax, the activations and dropout-add run where the model's config sets "
    "masked_softmax_fusion, bias_activation_fusion and bias_dropout_fusion"
)


def summary(run: Run | None) -> str:
    """Without a run, as for megatron-core, it goes by the patches alone."""
    indent = " " * 12
    lines = (
        textwrap.fill(
            text,
            100,
            initial_indent=f"  {label:<10}",
            subsequent_indent=indent,
            break_on_hyphens=False,
            break_long_words=False,
        )
        for label, text in _lines(run)
    )
    return "\n".join(["megatron-kernels:", *lines])


def _lines(run: Run | None) -> Iterator[tuple[str, str]]:
    backend = backends.backend_for(devices.accelerator_type())
    reasons, names = _reasons(run), {fusion.name for fusion in FUSIONS}
    yield "backend", backend.name + ("" if backend.compiled else " (plain formulas, no kernels)")
    yield "fork", forks.name()
    yield "fused", ", ".join(name for name, why in reasons.items() if why is None) or "nothing"
    yield "fixes", ", ".join(sorted(record.applied - names)) or "none"
    if record.trusted:
        yield "trusted", ", ".join(sorted(record.trusted))
    yield from (("not used", f"{name}: {why}") for name, why in reasons.items() if why)
    notes = [extensions.note(), *(_advice(run) if run else [_CORE_SWITCHES])]
    yield from (("note", text) for text in notes if text)
    hazards = [hazard(run.args) for hazard in (*positions.HAZARDS, *fixes.HAZARDS)] if run else []
    yield from (("WARNING", text) for text in (forks.unknown_checkout(), *hazards) if text)


def _reasons(run: Run | None) -> dict[str, str | None]:
    """By patch, why it will not run, or None for a fusion that will."""
    if run is None:
        return {f.name: None for f in FUSIONS if f.name in record.applied} | record.refused
    asked_for = (f for f in FUSIONS if not f.opt_in or f.name in record.enabled)
    return {f.name: run.why_not(f) for f in asked_for if f.wanted(run)} | record.refused


def _advice(run: Run) -> list[str | None]:
    return [fusion.advice(run) for fusion in FUSIONS if run.uses(fusion)]


def _announce(run: Run | None) -> None:
    if patching.is_first_rank():
        print(summary(run), flush=True)


def _print_unless_obsolete(*values: Any, **options: Any) -> None:
    if not any(_OBSOLETE_WARNING in str(value) for value in values):
        builtins.print(*values, **options)


def _plan_load(fused_kernels: ModuleType) -> list[Edit]:
    return [patching.replace(fused_kernels, "load", prebuild.load)]


def _plan_start(initialize: ModuleType) -> list[Edit]:
    get_args = initialize.get_args

    def compile_dependencies(original: Callable[[], None]) -> None:
        args = get_args()
        run = Run(args)
        _announce(run)
        # The fork would warn, or exit, over limits on the shape that no longer exist.
        lifted = any(map(run.uses, (softmax.SOFTMAX, sdpa.SDPA, flash.FLASH_SDPA)))
        aborts = lifted and run.option(_ABORT)
        if lifted:
            vars(initialize)["print"] = _print_unless_obsolete
        if aborts:
            setattr(args, _ABORT, False)
        try:
            original()
        finally:
            vars(initialize).pop("print", None)
            if aborts:
                setattr(args, _ABORT, True)
        if "build" in record.applied and not run.option("use_dataset_only"):
            prebuild.load(args)  # deepspeedai's asks for a build on CUDA only

    return [patching.wrap(initialize, "_compile_dependencies", compile_dependencies)]


def _plan_core_summary(parallel_state: ModuleType) -> list[Edit]:
    if patching.fork_on_path():
        return []

    def initialize(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _announce(None)

    return [patching.wrap(parallel_state, "initialize_model_parallel", initialize)]


def _warn_if_unknown(_: ModuleType) -> list[Edit]:
    """On import, since such a checkout may never reach the summary."""
    if text := forks.unknown_checkout():
        patching.warn(text)
    return []


PATCHES = (
    Patch("build", "megatron.fused_kernels", _plan_load),
    Patch("startup", "megatron.initialize", _plan_start),
    Patch("startup", "megatron.core.parallel_state", _plan_core_summary, forks_only=False),
    *(
        Patch("startup", module, _warn_if_unknown, forks_only=False)
        for module in ("megatron", "megatron.core", "megatron.legacy", "megatron.training")
    ),
)
