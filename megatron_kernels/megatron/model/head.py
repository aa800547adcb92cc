"""GPT's output layer and loss: from 16-bit logits, or without the logits of all tokens at once.

Either is done only where the logits go to the fork's own loss, and nowhere else.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import forks, patching, plain
from megatron_kernels.megatron.model import linear, loss
from megatron_kernels.megatron.patching import Edit, Patch

GPT, _LANGUAGE_MODEL = "megatron.model.gpt_model", "megatron.model.language_model"
HALF, LINEAR = "half-logits", "linear-cross-entropy"


class Logits(NamedTuple):
    """The argument of `token_losses`: logits of any dtype, or the two factors of their product."""

    x: Tensor
    weight: Tensor | None = None


def token_losses(logits: Logits, labels: Tensor, *, split_sequence: bool = False) -> Tensor:
    """Returns each token's loss. Under Ulysses, `split_sequence`, it gathers all ranks' tokens."""
    gpt, (x, weight) = sys.modules[GPT], logits
    group = None if split_sequence else gpt.mpu.get_tensor_model_parallel_group()
    if weight is None:
        losses = loss.of_logits(x, labels, group)
    elif getattr(gpt.get_args(), "sequence_parallel", False):
        x = gpt.tensor_parallel.gather_from_sequence_parallel_region(x)  # which sums the gradient
        losses = mk.linear_cross_entropy(
            x, weight, labels, group=group, reduce_hidden_gradient=False
        )
    else:
        losses = mk.linear_cross_entropy(x, weight, labels, group=group)
    if split_sequence:
        return loss.GatherSequence.apply(losses, gpt.mpu.get_sequence_parallel_group())
    return losses


def _deepspeedai(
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
    if labels is None or not parallel_output or fpdt or not has_our_loss(split):
        return theirs(lm_output, labels, logit_weights, parallel_output, fp16_lm_cross_entropy)
    logits = _project(lm_output, logit_weights)
    return token_losses(logits, labels.T.contiguous(), split_sequence=split).T.contiguous()


def _bigscience(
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
    if labels is None or get_key_value or not stays_split or not has_our_loss():
        rest = get_key_value, parallel_output, forward_method_parallel_output, fp16_lm_cross_entropy
        return theirs(lm_output, labels, logit_weights, *rest)
    return token_losses(_project(lm_output, logit_weights), labels)


def _project(hidden: Tensor, weight: Tensor) -> Logits:
    if may_skip_product():
        return Logits(hidden, weight)
    return Logits(sys.modules[GPT].parallel_lm_logits(hidden, weight, True))


def has_our_loss(split_sequence: bool = False) -> bool:
    """Says whether the function that the fork would give its logits to is our cross entropy."""
    if split_sequence:
        package, module, name = "sequence_parallel", loss.ULYSSES_MODULE, loss.ULYSSES_FUNCTION
    elif not forks.is_bigscience():
        package, module, name = "tensor_parallel", loss.MODULE, loss.FUNCTION
    else:
        package, module, name = "mpu", loss.BIGSCIENCE_MODULE, loss.FUNCTION
    patch = next(filter(plain.holds, (LINEAR, HALF)), None)
    if not patch or not plain.holds("ulysses-loss" if split_sequence else "cross-entropy"):
        return False
    return plain.is_forks(getattr(vars(sys.modules[GPT])[package], name), patch, module, name)


def may_skip_product() -> bool:
    gpt, name = sys.modules[GPT], "parallel_lm_logits"
    # That schedule puts off each weight's gradient, inside the fork's linear layer.
    if not plain.holds(LINEAR) or getattr(gpt.get_args(), "enable_zbh1_pipeline", False):
        return False
    return plain.is_forks(getattr(gpt, name), LINEAR, _LANGUAGE_MODEL, name)


def _plan(gpt: ModuleType) -> list[Edit]:
    patching.expect_known(gpt, "post_language_model_processing")
    head = _bigscience if forks.is_bigscience() else _deepspeedai
    return [patching.wrap(gpt, "post_language_model_processing", head)]


def _plan_linear(gpt: ModuleType) -> list[Edit]:
    """Checks all the code of the product that is skipped, down to the sum of its gradient."""
    patching.expect_known(_LANGUAGE_MODEL, "parallel_lm_logits")
    package, copy = "megatron.mpu", "copy_to_tensor_model_parallel_region"
    if not forks.is_bigscience():
        package = "megatron.core.tensor_parallel"
        product = "linear_with_grad_accumulation_and_async_allreduce"
        patching.expect_known(linear.MODULE, product, linear.FUNCTION)
        patching.watch(package, product)
    patching.expect_known(f"{package}.mappings", copy, "_CopyToModelParallelRegion", "_reduce")
    patching.watch(package, copy)
    return _plan(gpt)


PATCHES = (Patch(HALF, GPT, _plan), Patch(LINEAR, GPT, _plan_linear))
