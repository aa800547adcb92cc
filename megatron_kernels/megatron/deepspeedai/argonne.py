"""Repairs of argonne-lcf's fork alone."""

import functools
import traceback
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron.environment.optimizers import FusedAdam
from megatron_kernels.megatron.patching import Function, Patch, Plan, contains


def _stopping(step: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        return step(*args, **kwargs)
    except Exception as error:
        traceback.print_exc()
        # The fork catches any Exception.
        raise SystemExit("megatron-kernels: error: the optimizer's step failed") from error


def _plan_step_errors(plan: Plan, training: ModuleType) -> None:
    """Stops the job at a failed optimizer step, which the fork would count as a skipped one."""
    if not contains(training, "except Exception: update_successful = False"):
        return

    def setup(theirs: Function, *args: Any, **kwargs: Any) -> Any:
        model, *others = theirs(*args, **kwargs)
        if training.get_args().deepspeed:
            model[0].step = functools.partial(_stopping, model[0].step)
        return model, *others

    plan.wrap(training, "setup_model_and_optimizer", setup)


def _plan_distributed_optimizer(plan: Plan, module: ModuleType) -> None:
    """Lets the distributed optimizer accept torch's Adam beside our stand-in for apex's.

    It accepts torch's only if apex does not import, and our stand-in does import.
    """
    has_ours = vars(module).get("Adam") is FusedAdam
    if has_ours and contains(module, "except", "from torch.optim import Adam"):
        plan.set(module, "Adam", (FusedAdam, torch.optim.Adam))


PATCHES = (
    Patch("step-errors", "megatron.training", _plan_step_errors),
    Patch("apex", "megatron.optimizer.distrib_optimizer", _plan_distributed_optimizer),
)
