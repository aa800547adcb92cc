"""megatron-core's two cross entropies on our kernel."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels.megatron.fused.loss import FUNCTION, NAME, of_logits
from megatron_kernels.megatron.patching import Fusion, Job, Plan, Session

FUSED_FUNCTION = f"fused_{FUNCTION}"
_OPTIONS = ("label_smoothing", "return_logsumexp")  # the second is OpenEuroLLM's, for its z-loss


@dataclasses.dataclass(frozen=True)
class UnmadeLogits:
    """Goes to a model's loss in place of logits, so that its code around that call still runs."""

    loss: Callable[..., Any]  # of the target and of _OPTIONS
    make: Callable[[slice], Any]  # the logits of some positions, for what is only logged


@dataclasses.dataclass(frozen=True)
class SpareLogits:
    """Goes to a model's loss in place of logits that nobody else holds, which it may overwrite."""

    tensor: Tensor


def _loss(session: Session, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(theirs).bind(*args, **kwargs)  # forks order them otherwise
    given = dict(call.arguments)
    logits, target = given.pop("vocab_parallel_logits"), given.pop("target")
    if is_spare := isinstance(logits, SpareLogits):
        logits = call.arguments["vocab_parallel_logits"] = logits.tensor
    group = given.pop("tp_group", None)
    options = {name: value for name, value in given.items() if value}
    if isinstance(logits, UnmadeLogits) and options.pop("return_argmax", False):
        return logits.loss(target, **options), None  # core then asks the logits
    if others := sorted(options.keys() - _OPTIONS):
        session.decline(NAME, f"--{others[0].replace('_', '-')}")
    elif isinstance(logits, UnmadeLogits):
        return logits.loss(target, **options)
    elif session.holds(NAME):
        if group is None:
            group = sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_group()
        return of_logits(session, logits, target, group, overwrite_logits=is_spare, **options)
    return theirs(*call.args, **call.kwargs)


def _plan(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, "VocabParallelCrossEntropy", FUNCTION, "_VocabParallelCrossEntropy")
    if hasattr(module, "unfused_cross_entropy"):
        plan.expect_known(module, "unfused_cross_entropy")
    plan.forward(module, FUNCTION, _loss)


def _plan_fused(plan: Plan, module: ModuleType) -> None:
    steps = ("logits_max", "predicted_logits", "cross_entropy_loss", "gradients")
    helpers = (f"calculate_{step}" for step in steps)
    plan.expect_known(module, FUSED_FUNCTION, "_VocabParallelCrossEntropy", *helpers)
    plan.expect_known(module.VocabParallelCrossEntropy.__module__, "VocabParallelCrossEntropy")
    plan.forward(module, FUSED_FUNCTION, _loss)


def _other_loss(job: Job) -> str | None:
    chosen = job.option("cross_entropy_loss_fusion") and job.option("cross_entropy_fusion_impl")
    return f"--cross-entropy-fusion-impl {chosen}" if chosen and chosen != "native" else None


PATCHES = (
    Fusion(NAME, "megatron.core.tensor_parallel.cross_entropy", _plan, _other_loss),
    Fusion(NAME, "megatron.core.fusions.fused_cross_entropy", _plan_fused),
    # From core 0.21 on
    Fusion(NAME, "megatron.core.ops.loss.cross_entropy", _plan, _other_loss),
    Fusion(NAME, "megatron.core.ops.loss.fused_cross_entropy", _plan_fused),
)
