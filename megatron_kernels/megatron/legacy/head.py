"""GPT's output layer and loss: from 16-bit logits, or without the logits of all tokens at once.

Either is done only where the logits go to the fork's own loss, and nowhere else.
"""

import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.fused import loss
from megatron_kernels.megatron.patching import Plan, Session, plain

GPT, _LANGUAGE_MODEL = "megatron.model.gpt_model", "megatron.model.language_model"
HALF, LINEAR = "half-logits", loss.LINEAR


class Logits(NamedTuple):
    """The argument of `token_losses`: logits of any dtype, or the two factors of their product."""

    x: Tensor
    weight: Tensor | None = None


def token_losses(
    session: Session, logits: Logits, labels: Tensor, group: Any, name: str = loss.NAME
) -> Tensor:
    """Returns each token's loss, with the vocabulary split over `group`. `name` is its fusion."""
    gpt, (x, weight) = sys.modules[GPT], logits
    if weight is None or not _wants_linear(session):
        # Logits that are made here reach nobody else. Those that a pipeline stage returns stay in
        # DeepSpeed's buffers after backward, until a later micro-batch replaces them.
        x = x if weight is None else gpt.parallel_lm_logits(x, weight, True)
        if x.dtype != torch.float32:
            session.use(HALF)
        options = {"group": group, "overwrite_logits": weight is not None}
        return session.run(name, mk.vocab_parallel_cross_entropy, x, labels, **options)
    is_split = getattr(gpt.get_args(), "sequence_parallel", False)
    if is_split:
        x = gpt.tensor_parallel.gather_from_sequence_parallel_region(x)  # which sums the gradient
    options = {"group": group, "reduce_hidden_gradient": not is_split}
    return session.run(LINEAR, mk.linear_cross_entropy, x, weight, labels, **options)


def vocabulary_group() -> Any:
    return sys.modules[GPT].mpu.get_tensor_model_parallel_group()


def project(session: Session, hidden: Tensor, weight: Tensor) -> Logits:
    if may_skip_product(session):
        return Logits(hidden, weight)
    return Logits(sys.modules[GPT].parallel_lm_logits(hidden, weight, True))


def has_our_loss(
    session: Session, package: str, function: str = loss.FUNCTION, name: str = loss.NAME
) -> bool:
    """Says whether the function of `package` that would get the logits is the fusion `name`."""
    patch = next(filter(session.holds, (HALF, LINEAR)), None)
    if not patch or not (session.holds(name) or session.decline(patch, f"it needs {name}")):
        return False
    called = getattr(vars(sys.modules[GPT])[package.rpartition(".")[2]], function)
    return plain.is_forks(session, called, patch, f"{package}.cross_entropy", function)


def _wants_linear(session: Session) -> bool:
    args = sys.modules[GPT].get_args()
    words = args.padded_vocab_size // args.tensor_model_parallel_size
    tokens = (
        args.micro_batch_size * args.seq_length // getattr(args, "ds_sequence_parallel_size", 1)
    )
    return loss.wants_linear(session, tokens * words, args.params_dtype)


def may_skip_product(session: Session) -> bool:
    """Says whether the output layer's product may be left to `token_losses`."""
    gpt, name = sys.modules[GPT], "parallel_lm_logits"
    if not session.holds(LINEAR):
        return False
    # That schedule puts off each weight's gradient, inside the fork's linear layer.
    if getattr(gpt.get_args(), "enable_zbh1_pipeline", False):
        return session.decline(LINEAR, "--enable-zbh1-pipeline")
    return plain.is_forks(session, getattr(gpt, name), LINEAR, _LANGUAGE_MODEL, name)


def expect_known_product(plan: Plan, package: str) -> None:
    """Checks the code of the product that the linear loss skips, down to its gradient's sum."""
    copy = "copy_to_tensor_model_parallel_region"
    plan.expect_known(_LANGUAGE_MODEL, "parallel_lm_logits")
    plan.expect_known(f"{package}.mappings", copy, "_CopyToModelParallelRegion", "_reduce")
    plan.watch(package, copy)


def plan_loss(plan: Plan, module: ModuleType) -> None:
    def ours(
        session: Session, vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0
    ) -> Tensor:
        group = module.get_tensor_model_parallel_group()
        return loss.of_logits(session, vocab_parallel_logits, target, group, label_smoothing)

    plan.expect_known(module, loss.FUNCTION, "_VocabParallelCrossEntropy")
    plan.substitute(module, loss.FUNCTION, ours)
