"""Megatron-LM's start: defaults that need no apex or Transformer Engine, our build and summary."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron import patching, startup, startup_check
from megatron_kernels.megatron.core.job import CoreJob
from megatron_kernels.megatron.fixes import common
from megatron_kernels.megatron.model import dropout_add
from megatron_kernels.megatron.patching import Edit, Patch, record

_ARGUMENTS, _INITIALIZE = "megatron.training.arguments", "megatron.training.initialize"


def _has_transformer_engine() -> bool:
    engine = sys.modules.get("megatron.core.extensions.transformer_engine")
    return engine is not None and getattr(engine, "HAVE_TE", True)


def _parse_args(theirs: Callable[..., Any], provider: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Parses the arguments with defaults that need no apex or Transformer Engine, if missing.

    A flag that the user gives still holds.
    """
    provider = kwargs.pop("extra_args_provider", provider)

    def with_defaults(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        if not _has_transformer_engine():
            parser.set_defaults(transformer_impl="local", apply_rope_fusion=False)
        if "fused_weight_gradient_mlp_cuda" not in sys.modules:
            parser.set_defaults(gradient_accumulation_fusion=False)
        return provider(parser) if provider else parser

    parsed = theirs(with_defaults, *args, **kwargs)
    if getattr(parsed, "transformer_impl", "local") != "local" and not _has_transformer_engine():
        raise SettingError(
            f"--transformer-impl {parsed.transformer_impl} needs Transformer Engine, which cannot "
            "be imported. Leave that option out to train on these kernels"
        )
    return parsed


def _plan_dataset_helper(utilities: ModuleType) -> list[Edit]:
    folder = Path(utilities.__file__ or "").parent
    if not (folder / "Makefile").is_file():  # a wheel, which comes with the helper built
        return [patching.replace(utilities, "compile_helpers", lambda: None)]
    make = partial(common.make_helper, folder, "helpers_cpp")
    return [patching.replace(utilities, "compile_helpers", make)]


def _plan_no_limits(initialize: ModuleType) -> list[Edit]:
    """Silences Megatron-LM's warning of limits on the softmax's shape, which our kernel lacks."""

    def warn(theirs: Callable[..., None], message: str, *args: Any, **kwargs: Any) -> None:
        if startup.OBSOLETE_WARNING not in message.lower():
            theirs(message, *args, **kwargs)

    is_needed = "softmax" in record.applied and hasattr(initialize, "warn_rank_0")
    return [patching.wrap(initialize, "warn_rank_0", warn)] if is_needed else []


def _set_up(theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result, training = theirs(*args, **kwargs), sys.modules[startup.CORE_TRAINING]
    job = CoreJob.of(training.get_args(), result[0])
    startup.prepare(job, result[0], training.mpu)
    job.refuse_unmet_options()
    return result


PATCHES = (
    Patch.wrapping("defaults", _ARGUMENTS, "parse_args", _parse_args, where="core"),
    Patch.wrapping("launcher", _ARGUMENTS, "parse_args", common.parse_in_job, where="core"),
    Patch("dataset-helper", "megatron.core.datasets.utils", _plan_dataset_helper, where="core"),
    Patch.wrapping("build", "megatron.legacy.fused_kernels", "load", startup.skip, where="core"),
    Patch("dropout-add", _INITIALIZE, dropout_add.plan_forks_warm_up, where="core"),
    Patch("startup", _INITIALIZE, _plan_no_limits, where="core"),
    *(
        Patch.wrapping(name, startup.CORE_TRAINING, function, wrapper, where="core")
        for name, function, wrapper in (
            ("build", "setup_model_and_optimizer", _set_up),
            (startup_check.NAME, "setup_model_and_optimizer", _set_up),
            ("startup", "setup_model_and_optimizer", _set_up),
            ("startup", "train_step", startup.train_step),
        )
    ),
)
