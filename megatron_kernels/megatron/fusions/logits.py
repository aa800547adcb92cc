"""GPT's logits: given to our loss in 16 bits, or never computed for all tokens at once."""

import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import cross_entropy
from megatron_kernels.megatron.fusions.cross_entropy import HalfLogits, PendingLogits
from megatron_kernels.megatron.fusions.fusion import Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit

_GPT = "megatron.model.gpt_model"


class _Head(threading.local):
    has_labels: bool | None = None  # None in the pipeline model, which has no such function


_head = _Head()


def _note_labels(
    original: Callable[..., Any], lm_output: Any, labels: Any, *args: Any, **kwargs: Any
) -> Any:
    _head.has_labels = labels is not None
    try:
        return original(lm_output, labels, *args, **kwargs)
    finally:
        _head.has_labels = None


def _plan_head(gpt: ModuleType) -> Edit:
    """Checks that the logits go to the loss and nowhere else."""
    pipeline_loss = "CrossEntropy" if hasattr(gpt, "CrossEntropy") else "get_cross_entropy"
    own_loss = ["GPTModelPipe.loss_func"] * hasattr(gpt.GPTModelPipe, "loss_func")
    head = "post_language_model_processing"
    patching.expect_known(gpt, head, pipeline_loss, "GPTModelPipe.__init__", *own_loss)
    return patching.wrap(gpt, head, _note_labels)


def _plan_half_logits(gpt: ModuleType) -> list[Edit]:
    def project(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        logits = original(*args, **kwargs)
        marks = _head.has_labels and Run.current().uses(HALF_LOGITS)
        return logits.as_subclass(HalfLogits) if marks else logits

    def last_pipeline_layer(original: Callable[[Any], Any], logits: Any) -> Any:
        # Evaluation may hand the logits to the user, so only training does without the copy.
        if type(logits) is Tensor and logits.requires_grad and Run.current().uses(HALF_LOGITS):
            return logits.as_subclass(HalfLogits)
        return original(logits)

    return [
        _plan_head(gpt),
        patching.wrap(gpt, "parallel_lm_logits", project),
        patching.wrap(gpt, "float16_to_fp32", last_pipeline_layer),
    ]


def _loss_obstacle(run: Run) -> str | None:
    loss = cross_entropy.loss_of(run)
    return run.fpdt or (f"it needs {loss.name}" if run.why_not(loss) else None)


class _PutOff(torch.autograd.Function):
    """A zero for each token, which takes the gradient of that token's loss to the output layer.

    DeepSpeed hooks the gradient of a pipeline stage's output: it prepares its optimizer there, and
    may scale. So that output must be a tensor that all of the gradient passes, and passes first.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, losses: list[Any]) -> Tensor:
        ctx.losses = losses  # filled in once the targets are known
        return hidden.new_zeros(hidden.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, Tensor, None]:
        loss, inputs = ctx.losses.pop()
        dhidden, dweight = torch.autograd.grad(loss, inputs, dloss)
        return dhidden, dweight, None


def _pending(hidden: Tensor, weight: Tensor) -> PendingLogits | None:
    run, in_pipeline = Run.current(), _head.has_labels is None
    goes_to_loss = torch.is_grad_enabled() if in_pipeline else _head.has_labels
    if not goes_to_loss or not run.uses(LINEAR_CROSS_ENTROPY):
        return None
    split_sequence = run.option("sequence_parallel")
    if split_sequence:
        from megatron.core import tensor_parallel

        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)  # sums the gradient
    linear_loss = partial(mk.linear_cross_entropy, reduce_hidden_gradient=not split_sequence)
    if not in_pipeline:
        pending = hidden.new_empty(0).as_subclass(PendingLogits)
        pending.loss = lambda _, target, group: linear_loss(hidden, weight, target, group=group)
        return pending

    losses: list[Any] = []
    inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()

    def loss(zeros: Tensor, target: Tensor, group: Any) -> Tensor:
        result = linear_loss(*inputs, target, group=group)
        losses.append((result, inputs))
        return result.detach() + zeros

    pending = _PutOff.apply(hidden, weight, losses).as_subclass(PendingLogits)
    pending.loss = loss
    return pending


def _plan_linear(gpt: ModuleType) -> list[Edit]:
    patching.expect_known("megatron.model.language_model", "parallel_lm_logits")

    def project(
        original: Callable[..., Tensor], hidden: Tensor, weight: Tensor, parallel_output: bool
    ) -> Tensor:
        pending = _pending(hidden, weight) if parallel_output else None
        return original(hidden, weight, parallel_output) if pending is None else pending

    def untied(original: Callable[..., Any], self: Any, inputs: Any, **kwargs: Any) -> Any:
        pending = _pending(inputs, self.lm_head.weight) if isinstance(inputs, Tensor) else None
        return original(self, inputs, **kwargs) if pending is None else pending

    edits = [_plan_head(gpt), patching.wrap(gpt, "parallel_lm_logits", project)]
    if hasattr(gpt, "LMHeadPipe"):
        patching.expect_known("megatron.model.transformer", "LMHeadPipe")
        linear = "ColumnParallelLinear.forward", "LinearWithGradAccumulationAndAsyncCommunication"
        patching.expect_known("megatron.core.tensor_parallel.layers", *linear)
        edits.append(patching.wrap(gpt.LMHeadPipe, "forward", untied))
    return edits


def _linear_obstacle(run: Run) -> str | None:
    if not run.is_gpt:
        return "it is for GPT's output layer"
    # This schedule puts off each weight's gradient, inside the fork's linear layer.
    return _loss_obstacle(run) or run.given("enable_zbh1_pipeline")


def _makes_logits(run: Run) -> bool:
    return not run.uses(LINEAR_CROSS_ENTROPY) or (run.is_pipeline_model and not run.training)


def dtype_at_loss(run: Run) -> torch.dtype | None:
    """Of the logits that the plain loss gets, or None if it gets none."""
    if not _makes_logits(run):
        return None
    if run.is_pipeline_model:
        return run.dtype if run.training and run.uses(HALF_LOGITS) else torch.float32
    stays = run.uses(HALF_LOGITS) or run.option("fp16_lm_cross_entropy")
    return run.dtype if stays else torch.float32


def _warm_up_linear(run: Run) -> Calls:
    if not _makes_logits(run):
        args = run.args
        length = args.seq_length // run.option("ds_sequence_parallel_size", 1)
        target = torch.zeros(length, args.micro_batch_size, dtype=torch.long, device=run.device)
        hidden = run.empty(*target.shape, 8)
        yield mk.linear_cross_entropy(
            hidden, run.empty(args.padded_vocab_size // run.ranks, 8), target
        )


HALF_LOGITS = Fusion(
    "half-logits",
    {_GPT: _plan_half_logits},
    wanted=lambda run: (
        run.is_gpt and run.dtype != torch.float32 and not run.uses(LINEAR_CROSS_ENTROPY)
    ),
    obstacle=_loss_obstacle,
)
LINEAR_CROSS_ENTROPY: Fusion = Fusion(
    "linear-cross-entropy",
    {_GPT: _plan_linear},
    obstacle=_linear_obstacle,
    warm_up=_warm_up_linear,
    opt_in=True,
)
