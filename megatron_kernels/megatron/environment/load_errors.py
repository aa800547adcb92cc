"""A checkpoint that cannot be loaded ends the job with status 1. Every Megatron exits with 0."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron.patching import Function, Patch, Plan

NAME = "load-errors"
_LOADED_IN_PLACE = ("fsdp_dtensor", "torch_dcp")  # by torch, which refuses a missing name itself


def _exit_with_error(theirs: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        return theirs(*args, **kwargs)
    except SystemExit as stop:
        if stop.code:
            raise
        cause = repr(stop.__context__) if stop.__context__ else "rank 0's output says why"
        raise SystemExit(f"megatron-kernels: error: no checkpoint was loaded: {cause}") from stop


def _plan_status(plan: Plan, checkpointing: ModuleType) -> None:
    for name in ("load_checkpoint", "load_args_from_checkpoint"):
        if hasattr(checkpointing, name):
            plan.wrap(checkpointing, name, _exit_with_error)


def _refuse_other_names(model: torch.nn.Module, keys: Any) -> None:
    missing = [name for name, _ in model.named_parameters() if name in keys.missing_keys]
    unused = [name for name in keys.unexpected_keys if not name.endswith("_extra_state")]
    if missing and unused:
        raise MegatronKernelsError(
            f"the checkpoint lacks {len(missing)} of the model's parameters, such as {missing[0]}, "
            f"and has others, such as {unused[0]}. Give the options that it was saved with, "
            "--transformer-impl among them, or convert it to the torch_dist format"
        )


def _plan_names(plan: Plan, checkpointing: ModuleType) -> None:
    """Stops Megatron-LM where it would train on from the few weights whose names match."""

    def load(theirs: Function, ddp_model: Any, *args: Any, **kwargs: Any) -> Any:
        if checkpointing.get_args().ckpt_format in _LOADED_IN_PLACE:
            return theirs(ddp_model, *args, **kwargs)
        with ExitStack() as hooks:
            for chunk in checkpointing.unwrap_model(ddp_model) * kwargs.get("strict", True):
                hooks.enter_context(chunk.register_load_state_dict_post_hook(_refuse_other_names))
            return theirs(ddp_model, *args, **kwargs)

    plan.wrap(checkpointing, "load_checkpoint", load)


PATCHES = (
    Patch(NAME, "megatron.checkpointing", _plan_status),
    Patch(NAME, "megatron.training.checkpointing", _plan_status),
    Patch(NAME, "megatron.training.checkpointing", _plan_names),
)
