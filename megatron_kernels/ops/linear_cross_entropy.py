"""The output layer and its cross entropy together, without all the logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels.ops.logits import add_over_ranks, as_cap, as_words, gathered, shard_of
from megatron_kernels.ops.token_chunks import ThreeProducts, has_three_products
from megatron_kernels.ops.word_chunks import LinearCrossEntropyForward, linear_cross_entropy_forward
from megatron_kernels.runtime.arguments import check_constant, check_flag, check_like, check_tensor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    bias: Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    reduce_hidden_gradient: bool = True,
    return_logsumexp: bool = False,
    main_grad: Tensor | None = None,
    token_weights: Tensor | None = None,
    broken_promises: Tensor | None = None,
) -> Any:
    """`vocab_parallel_cross_entropy` of `F.linear(hidden, weight, bias)`, without all its logits.

    The products are in the dtype of `hidden`. With `group`, `weight` and `bias` are this rank's
    words; `reduce_hidden_gradient=False` then leaves the gradient of `hidden` as this rank's share.
    With `main_grad`, backward adds the gradient of `weight` to that, and returns none for it.

    `token_weights` promises that the loss's gradient will be a multiple of them, which saves one of
    four products. They change no result. If the promise is broken, backward is many times slower,
    and adds 1 to `broken_promises`.
    """
    check_tensor("hidden", hidden)
    check_tensor("weight", weight)
    check_flag("reduce_hidden_gradient", reduce_hidden_gradient)
    check_flag("return_logsumexp", return_logsumexp)
    target, cap = as_words(target), as_cap(soft_cap)
    _check_beside(hidden, "main_grad", main_grad, weight.shape)
    _check_beside(hidden, "token_weights", token_weights, target.shape)
    _check_beside(hidden, "broken_promises", broken_promises, ())
    check_like("broken_promises", broken_promises, (), torch.int64)
    shard, shards = shard_of(group)
    if shards > 1 and reduce_hidden_gradient:
        hidden = _AddGradientOverRanks.apply(hidden, group)
    arguments = (hidden, weight, bias, target, label_smoothing, z_loss, cap, shard, shards)

    if token_weights is not None and not return_logsumexp and not torch.compiler.is_compiling():
        call = LinearCrossEntropyForward(*arguments, None, main_grad)
        if has_three_products(call):
            return ThreeProducts.apply(hidden, weight, call, group, token_weights, broken_promises)
    stats = None
    if shards > 1:
        with torch.no_grad():
            _, _, own = linear_cross_entropy_forward(*arguments, None, None)
        stats = gathered(own, group)
    loss, logsumexp, _ = linear_cross_entropy_forward(*arguments, stats, main_grad)
    return (loss, logsumexp) if return_logsumexp else loss


def _check_beside(hidden: Tensor, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is None:
        return
    check_tensor(name, tensor)
    check_constant(name, tensor)
    if tensor.layout is not torch.strided or tensor.is_complex():
        raise TypeError(f"{name} must be a dense tensor of real numbers")
    if tensor.shape != shape or tensor.device != hidden.device:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} on {tensor.device}, but must have "
            f"{list(shape)} on {hidden.device}, to suit hidden, weight and target"
        )


class _AddGradientOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        total = dx.clone()
        add_over_ranks(total, ctx.group)
        return total, None
