"""megatron-core's two cross entropies on our kernel."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels.megatron.fused.loss import FUNCTION, NAME, of_logits
from megatron_kernels.megatron.patching import Fusion, Job, Plan, Session

FUSED_FUNCTION = f"fused_{FUNCTION}"


def _loss(
    session: Session,
    theirs: Callable[..., Tensor],
    vocab_parallel_logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    tp_group: Any = None,
    batch_invariant_tp_shards: int | None = None,
) -> Tensor:
    terms = vocab_parallel_logits, target
    if batch_invariant_tp_shards:
        session.decline(NAME, "--batch-invariant-tp-shards")
        return theirs(*terms, label_smoothing, tp_group, batch_invariant_tp_shards)
    if not session.holds(NAME):
        return theirs(*terms, label_smoothing, *([] if tp_group is None else [tp_group]))
    if tp_group is None:
        tp_group = sys.modules[theirs.__module__].get_tensor_model_parallel_group()
    return of_logits(session, *terms, tp_group, label_smoothing)


def _fused_loss(
    session: Session,
    theirs: Callable[..., Tensor],
    vocab_parallel_logits: Tensor,
    target: Tensor,
    tp_group: Any,
    batch_invariant_tp_shards: int | None = None,
) -> Tensor:
    terms = vocab_parallel_logits, target, tp_group
    if batch_invariant_tp_shards:
        session.decline(NAME, "--batch-invariant-tp-shards")
        return theirs(*terms, batch_invariant_tp_shards)
    return of_logits(session, *terms) if session.holds(NAME) else theirs(*terms)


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
    plan.forward(module, FUSED_FUNCTION, _fused_loss)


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
