"""Megatron-LM's start: defaults that need no apex or Transformer Engine, and the summary."""

import argparse
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.environment import launch
from megatron_kernels.megatron.patching import Function, Patch, Plan, importing
from megatron_kernels.megatron.startup import summary

_ARGUMENTS, _INITIALIZE = "megatron.training.arguments", "megatron.training.initialize"
_SUMS = "fused_weight_gradient_mlp_cuda"
_FSDPS = ("use_megatron_fsdp", "use_torch_fsdp2")


def _has_transformer_engine() -> bool:
    engine = sys.modules.get("megatron.core.extensions.transformer_engine")
    return engine is not None and getattr(engine, "HAVE_TE", True)


def _parse_args(theirs: Function, provider: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Parses the arguments with defaults that need no apex or Transformer Engine, if missing.

    A flag that the user gives still holds.
    """
    provider = kwargs.pop("extra_args_provider", provider)

    def with_defaults(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        if not _has_transformer_engine():
            parser.set_defaults(transformer_impl="local", apply_rope_fusion=False)
        if _SUMS not in sys.modules:
            parser.set_defaults(gradient_accumulation_fusion=False)
        return provider(parser) if provider else parser

    parsed = theirs(with_defaults, *args, **kwargs)
    if getattr(parsed, "transformer_impl", "local") != "local" and not _has_transformer_engine():
        raise SettingError(
            f"--transformer-impl {parsed.transformer_impl} needs Transformer Engine, which cannot "
            "be imported. Leave that option out to train on these kernels"
        )
    if importing.is_supplied(_SUMS) and any(map(vars(parsed).get, _FSDPS)):
        # Core then sums without that extension, in a way that needs Transformer Engine or fails.
        parsed.gradient_accumulation_fusion = False
    return parsed


def _plan_router(plan: Plan, utilities: ModuleType) -> None:
    """Lets core 0.16 route to experts. Without Transformer Engine, it never defines this name."""
    if not hasattr(utilities, "te_general_gemm"):
        plan.set(utilities, "te_general_gemm", None)


def _plan_version(plan: Plan, utilities: ModuleType) -> None:
    """Gives a missing Transformer Engine the version 0. Core 0.16 has None, and compares that."""
    plan.wrap(utilities, "get_te_version", lambda theirs: theirs() or utilities.PkgVersion("0"))


def _plan_dataset_helper(plan: Plan, utilities: ModuleType) -> None:
    folder = Path(utilities.__file__ or "").parent
    is_wheel = not (folder / "Makefile").is_file()  # which comes with the helper built
    make = partial(launch.make_helper, folder, "helpers_cpp")
    plan.replace(utilities, "compile_helpers", (lambda: None) if is_wheel else make)


def _plan_no_limits(plan: Plan, initialize: ModuleType) -> None:
    """Silences Megatron-LM's warning of limits on the softmax's shape, which our kernel lacks."""

    def warn(theirs: Function, message: str, *args: Any, **kwargs: Any) -> None:
        if summary.OBSOLETE_WARNING not in message.lower():
            theirs(message, *args, **kwargs)

    if "softmax" in plan.session.applied and hasattr(initialize, "warn_rank_0"):
        plan.wrap(initialize, "warn_rank_0", warn)


PATCHES = (
    Patch.wrapping("defaults", _ARGUMENTS, "parse_args", _parse_args),
    Patch("defaults", "megatron.core.transformer.moe.moe_utils", _plan_router),
    Patch("defaults", "megatron.core.utils", _plan_version),
    Patch.wrapping("launcher", _ARGUMENTS, "parse_args", launch.parse_in_job),
    Patch("dataset-helper", "megatron.core.datasets.utils", _plan_dataset_helper),
    Patch.wrapping("build", "megatron.legacy.fused_kernels", "load", lambda *_: None),
    Patch("startup", _INITIALIZE, _plan_no_limits),
    Patch("startup", "megatron.training.training", summary.plan),
    *(
        Patch("startup", f"megatron.{package}", summary.warn_if_unknown)
        for package in ("core", "legacy", "training")
    ),
)
