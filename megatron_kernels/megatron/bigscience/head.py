"""The loss of GPTModel and GPTModelPipe."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels.megatron.fused import loss
from megatron_kernels.megatron.legacy import head, pipeline
from megatron_kernels.megatron.legacy.head import GPT, HALF, LINEAR, Logits
from megatron_kernels.megatron.patching import Fusion, Plan, Session

_MPU = "megatron.mpu"


def _postprocess(
    session: Session,
    theirs: Callable[..., Any],
    lm_output: Tensor,
    labels: Tensor | None,
    logit_weights: Tensor,
    get_key_value: bool,
    parallel_output: bool,
    forward_method_parallel_output: bool | None,
    fp16_lm_cross_entropy: bool,
) -> Any:
    stays_split = parallel_output and forward_method_parallel_output is not False
    if labels is None or get_key_value or not stays_split or not head.has_our_loss(session, _MPU):
        rest = get_key_value, parallel_output, forward_method_parallel_output, fp16_lm_cross_entropy
        return theirs(lm_output, labels, logit_weights, *rest)
    logits = head.project(session, lm_output, logit_weights)
    return head.token_losses(session, logits, labels, head.vocabulary_group())


def _pipeline_loss(
    session: Session, theirs: Any, is_prefix: bool, output: Any, labels: Any
) -> Tensor:
    if not isinstance(output, Logits):
        return theirs(output, labels)
    losses = head.token_losses(session, output, labels[0], head.vocabulary_group())
    counted, args = labels[1], sys.modules[GPT].get_args()
    total = (losses.view(-1) * counted.view(-1)).sum()
    if not is_prefix:
        return total / counted.sum()
    # A prefix model divides by the number of tokens that a random prefix leaves on average.
    sequences, length = counted.shape
    if args.loss_on_targets_only:
        reweighs = args.reweight_loss_based_on_position_frequency
        length = (length + 2) / 3 if reweighs else (length + 1) / 2
    return total / (sequences * length)


def _get_loss(session: Session, theirs: Callable[[bool], Any], is_prefix: bool) -> Any:
    return partial(_pipeline_loss, session, theirs(is_prefix), is_prefix)


def _takes_logits(_: Session, stage: Any) -> bool:
    return getattr(stage.loss_fn, "func", None) is _pipeline_loss


_ENGINE_FORWARD = partial(pipeline.engine_forward, _MPU, _takes_logits)


def _plan_head(plan: Plan, gpt: ModuleType) -> None:
    plan.expect_known(gpt, "post_language_model_processing", "get_cross_entropy")
    pipeline.plan_head(plan, gpt, _ENGINE_FORWARD)
    plan.forward(gpt, "post_language_model_processing", _postprocess)
    plan.forward(gpt, "get_cross_entropy", _get_loss)


def _plan_linear(plan: Plan, gpt: ModuleType) -> None:
    head.expect_known_product(plan, _MPU)
    _plan_head(plan, gpt)


PATCHES = (
    Fusion(loss.NAME, f"{_MPU}.cross_entropy", head.plan_loss),
    Fusion(HALF, GPT, _plan_head),
    Fusion(LINEAR, GPT, _plan_linear),
)
