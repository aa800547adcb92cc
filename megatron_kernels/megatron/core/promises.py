"""What spares the linear loss a product and a pass: the loss mask, and the weight's `main_grad`."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels import backends
from megatron_kernels.megatron.fused.loss import LINEAR, SHARE
from megatron_kernels.megatron.patching import Fusion, Plan, Session

NAME = "three-products"
_BROKEN = "a step's loss weighed the tokens otherwise than the model's loss_mask"


def promise(session: Session, x: Tensor, weight: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """Returns the options that promise the loss's gradient, if any. `mask` has the batch first."""
    if session.broken_promises is None or not torch.is_grad_enabled():
        return {}
    held, logits = 4 * weight.numel(), x.shape[:-1].numel() * len(weight) * x.dtype.itemsize
    if mask is None or mask.shape != (x.shape[1], len(x)) or mask.requires_grad:
        session.decline(NAME, "it is not given the weights of a loss's tokens, as loss_mask")
    elif x.dtype == torch.float16 or x.dtype != weight.dtype:
        session.decline(NAME, "the output layer is in fp16, or in two dtypes")
    elif held > min(2 * logits, session.memory / SHARE):  # the logits and their gradient
        session.decline(NAME, "the weight's gradient would take too much memory")
    else:
        session.use(NAME)
        return {"token_weights": mask.T.to(x.device), "broken_promises": session.broken_promises}
    return {}


def _train_step(counter: Any, session: Session, theirs: Any, *args: Any, **kwargs: Any) -> Any:
    """Allows promises until one is broken. The ranks that share a loss all see that in one step."""
    if not (session.holds(NAME) and session.holds(LINEAR)) or (NAME, _BROKEN) in session.declined:
        return theirs(*args, **kwargs)
    session.broken_promises = broken = counter()
    try:
        outcome = theirs(*args, **kwargs)
    finally:
        session.broken_promises = None
    if NAME in session.fused and broken.item():  # the step has just waited for the optimizer
        session.decline(NAME, _BROKEN)
    return outcome


def with_main_grad(layer: Any, x: Tensor, weight: Any) -> tuple[Tensor, Tensor | None]:
    """Returns the weight to multiply by, and its `main_grad` if core's layer would add to that."""
    marks = vars(weight)
    total, is_summed = marks.get("main_grad"), layer.gradient_accumulation_fusion
    is_ddps = "grad_added_to_main_grad" in marks and "__fsdp_param__" not in marks
    if not (is_summed and is_ddps and weight.requires_grad and total is not None):
        return weight, None
    if total.dtype != torch.float32 or x.dtype == torch.float64 or not total.is_contiguous():
        return weight, None
    return _AddedToMainGrad.apply(weight), total


class _AddedToMainGrad(torch.autograd.Function):
    """Gives core's DDP the placeholder by which it knows that a gradient is complete."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor:
        weight = ctx.weight
        weight.grad_added_to_main_grad = True
        if getattr(weight, "zero_out_wgrad", False):  # DDP adds it, with a tied embedding's share
            return weight.new_zeros(()).expand_as(weight)
        return torch.empty_like(weight)


def _plan(plan: Plan, training: ModuleType) -> None:
    @functools.cache  # one tensor for all steps, since a CUDA graph keeps its address
    def counter() -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=backends.default_device())

    plan.forward(training, "train_step", functools.partial(_train_step, counter))


PATCHES = (Fusion(NAME, "megatron.training.training", _plan),)
