"""The loss of GPTModel and GPTModelPipe, also under Ulysses, which splits the sequence."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.deepspeedai import linear
from megatron_kernels.megatron.fused import loss
from megatron_kernels.megatron.legacy import head, pipeline
from megatron_kernels.megatron.legacy.head import GPT, HALF, LINEAR, Logits
from megatron_kernels.megatron.patching import Fusion, Plan, Session

_TENSOR, _SEQUENCE = "megatron.core.tensor_parallel", "megatron.core.sequence_parallel"
_ULYSSES, _ULYSSES_FUNCTION = "ulysses-loss", "vocab_sequence_parallel_cross_entropy"


class _GatherSequence(torch.autograd.Function):
    """Gathers the ranks' parts of a sequence.

    Backward keeps only the gradient of this rank's part, since every rank computes the same total
    from the result.
    """

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.start, ctx.length = dist.get_rank(group) * len(part), len(part)
        whole = part.new_empty(dist.get_world_size(group) * len(part), *part.shape[1:])
        dist.all_gather_into_tensor(whole, part, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.narrow(0, ctx.start, ctx.length), None


def _whole_sequence(losses: Tensor) -> Tensor:
    group = sys.modules[f"{_SEQUENCE}.cross_entropy"].get_sequence_parallel_group()
    return _GatherSequence.apply(losses, group)


def _ulysses_losses(session: Session, logits: Logits, labels: Tensor) -> Tensor:
    return _whole_sequence(head.token_losses(session, logits, labels, None, _ULYSSES))


def _ulysses_function(
    session: Session, vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0
) -> Tensor:
    smoothing = loss.our_smoothing(label_smoothing, vocab_parallel_logits.shape[-1], None)
    terms = mk.vocab_parallel_cross_entropy, vocab_parallel_logits, target, smoothing
    return _whole_sequence(session.run(_ULYSSES, *terms, group=None))


def _postprocess(
    session: Session,
    theirs: Callable[..., Tensor],
    lm_output: Tensor,
    labels: Tensor | None,
    logit_weights: Tensor,
    parallel_output: bool,
    fp16_lm_cross_entropy: bool,
) -> Tensor:
    gpt = sys.modules[GPT]
    split = gpt.mpu.get_sequence_parallel_world_size() > 1
    fpdt = getattr(gpt.get_args(), "ds_sequence_parallel_fpdt", False)
    called = (_SEQUENCE, _ULYSSES_FUNCTION, _ULYSSES) if split else (_TENSOR,)
    if labels is None or not parallel_output or fpdt or not head.has_our_loss(session, *called):
        return theirs(lm_output, labels, logit_weights, parallel_output, fp16_lm_cross_entropy)
    terms = session, head.project(session, lm_output, logit_weights), labels.T.contiguous()
    losses = (
        _ulysses_losses(*terms) if split else head.token_losses(*terms, head.vocabulary_group())
    )
    return losses.T.contiguous()


def _pipeline_loss(session: Session, theirs: Any, output: Any, labels: Any) -> Tensor:
    if not isinstance(output, Logits):
        return theirs(output, labels)
    losses = head.token_losses(session, output, labels[0].T.contiguous(), head.vocabulary_group())
    return (losses.T.flatten() * labels[1].view(-1)).sum() / labels[1].sum()


def _takes_logits(session: Session, stage: Any) -> bool:
    function = stage.loss_fn
    if getattr(function, "__func__", 0) is session.originals.attribute(type(stage), "loss_func"):
        function = sys.modules[GPT].CrossEntropy  # which that method calls
    return session.originals.has(function, GPT, "CrossEntropy")


_ENGINE_FORWARD = partial(pipeline.engine_forward, _TENSOR, _takes_logits)


def _plan_head(plan: Plan, gpt: ModuleType) -> None:
    plan.expect_known(gpt, "post_language_model_processing", "CrossEntropy")
    if hasattr(gpt.GPTModelPipe, "loss_func"):
        plan.expect_known(gpt, "GPTModelPipe.loss_func")
    pipeline.plan_head(plan, gpt, _ENGINE_FORWARD)
    plan.forward(gpt, "post_language_model_processing", _postprocess)
    plan.forward(gpt, "CrossEntropy", _pipeline_loss)


def _plan_linear(plan: Plan, gpt: ModuleType) -> None:
    product = "linear_with_grad_accumulation_and_async_allreduce"
    plan.expect_known(linear.MODULE, product, linear.FUNCTION)
    plan.watch(_TENSOR, product)
    head.expect_known_product(plan, _TENSOR)
    _plan_head(plan, gpt)


def _plan_ulysses(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, _ULYSSES_FUNCTION, "_VocabSequenceParallelCrossEntropy")
    plan.substitute(module, _ULYSSES_FUNCTION, _ulysses_function)


PATCHES = (
    Fusion(loss.NAME, f"{_TENSOR}.cross_entropy", head.plan_loss),
    Fusion(_ULYSSES, f"{_SEQUENCE}.cross_entropy", _plan_ulysses),
    Fusion(HALF, GPT, _plan_head),
    Fusion(LINEAR, GPT, _plan_linear),
)
