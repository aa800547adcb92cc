"""The fork's start: our build in place of its own, and a summary of what the run will use."""

import builtins
import textwrap
from argparse import Namespace
from collections.abc import Callable
from types import ModuleType
from typing import Any

from megatron_kernels import backends
from megatron_kernels.distributed import devices
from megatron_kernels.megatron import patching, prebuild, usage
from megatron_kernels.megatron.fusions import rotary
from megatron_kernels.megatron.patching import Edit, Patch, record

_OBSOLETE_WARNING = "constraints for invoking optimized fused softmax"
_ABORT = "abort_on_unmet_fused_kernel_constraints"
_WRONG_ROPE = (
    "outside the pipeline model, this fork's rotary embedding takes cosines for angles. "
    "It is left so that checkpoints keep their meaning; for a new model add `--enable rope-angles`"
)
_WRONG_RECOMPUTATION = (
    "the pipeline model will recompute attention with other dropout masks, and so give wrong "
    "gradients, with or without these kernels; add --deepspeed-activation-checkpointing"
)


def summary(args: Namespace | None) -> str:
    """Without `args`, which megatron-core does not have, it goes by the patches alone."""
    backend = backends.backend_for(devices.accelerator_type())
    reasons: dict[str, str | None] = {n: None for n in usage.KERNELS if n in record.applied}
    if args is not None:
        reasons = usage.reasons_unfused(args)
    reasons.update(record.refused)
    sdpa = ["sdpa"] if "sdpa" in record.applied else []
    lines = [
        ("backend", backend.name + ("" if backend.compiled else " (plain formulas, no kernels)")),
        ("fused", ", ".join([n for n, why in reasons.items() if why is None] + sdpa) or "nothing"),
        ("fixes", ", ".join(sorted(record.applied - {*usage.KERNELS, *sdpa})) or "none"),
        *(("not used", f"{name}: {why}") for name, why in reasons.items() if why),
    ]
    if args is not None and _has_wrong_rope(args):
        lines.append(("WARNING", _WRONG_ROPE))
    if args is not None and _recomputes_wrongly(args):
        lines.append(("WARNING", _WRONG_RECOMPUTATION))
    body = (
        textwrap.fill(
            text,
            100,
            initial_indent=f"  {label:<10}",
            subsequent_indent=" " * 12,
            break_on_hyphens=False,
        )
        for label, text in lines
    )
    return "\n".join(["megatron-kernels:", *body])


def _is_pipeline_model(args: Namespace) -> bool:
    return bool(usage.option(args, "deepspeed") and not usage.option(args, "no_pipeline_parallel"))


def _recomputes_wrongly(args: Namespace) -> bool:
    """DeepSpeed restores its own generators only, and Megatron uses them only if told to."""
    recomputes = usage.option(args, "checkpoint_activations") or (
        usage.option(args, "recompute_granularity") == "full"
        and usage.option(args, "recompute_method") == "uniform"
    )
    return bool(
        recomputes
        and _is_pipeline_model(args)
        and usage.option(args, "attention_dropout")
        and not usage.option(args, "deepspeed_activation_checkpointing")
    )


def _has_wrong_rope(args: Namespace) -> bool:
    return (
        usage.uses_rotary(args)
        and not _is_pipeline_model(args)
        and usage.option(args, "ds_sequence_parallel_size", 1) == 1
        and "rope-angles" not in record.applied
        and rotary.confuses_tables_with_angles()
    )


def _announce(args: Namespace | None) -> None:
    if patching.is_first_rank():
        print(summary(args), flush=True)


def _print_unless_obsolete(*values: Any, **options: Any) -> None:
    if not any(_OBSOLETE_WARNING in str(value) for value in values):
        builtins.print(*values, **options)


def _plan_load(fused_kernels: ModuleType) -> list[Edit]:
    return [patching.replace(fused_kernels, "load", prebuild.load)]


def _plan_start(initialize: ModuleType) -> list[Edit]:
    get_args = initialize.get_args

    def compile_dependencies(original: Callable[[], None]) -> None:
        args = get_args()
        _announce(args)
        # The fork would warn, or exit, over limits on the shape that no longer exist.
        lifted = "softmax" in usage.fused(args) or "sdpa" in record.applied
        aborts = lifted and usage.option(args, _ABORT)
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
        if "build" in record.applied and not usage.option(args, "use_dataset_only"):
            prebuild.load(args)  # deepspeedai's asks for a build on CUDA only

    return [patching.wrap(initialize, "_compile_dependencies", compile_dependencies)]


def _plan_core_summary(parallel_state: ModuleType) -> list[Edit]:
    if patching.fork_on_path():
        return []

    def initialize(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _announce(None)

    return [patching.wrap(parallel_state, "initialize_model_parallel", initialize)]


PATCHES = (
    Patch("build", "megatron.fused_kernels", _plan_load),
    Patch("startup", "megatron.initialize", _plan_start),
    Patch("startup", "megatron.core.parallel_state", _plan_core_summary, forks_only=False),
)
