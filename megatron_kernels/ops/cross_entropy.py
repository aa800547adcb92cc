"""Cross entropy straight from 16-bit logits, which may be sharded by vocabulary."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels import torch_private
from megatron_kernels.ops.logits import (
    NO_CAP,
    STATISTICS,
    Logits,
    Loss,
    Results,
    as_cap,
    as_words,
    empty_results,
    gathered,
    merged,
    or_zeros,
    shard_of,
)
from megatron_kernels.runtime.arguments import (
    check_flag,
    check_like,
    check_range,
    check_rows,
    check_tensor,
    empty_like,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    group: "dist.ProcessGroup | None" = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    return_logsumexp: bool = False,
    overwrite_logits: bool = False,
) -> Any:
    """The fp32 loss of each target, as `F.cross_entropy` over the last axis of `logits`.

    With `group`, each of its ranks holds an equal part of the vocabulary, in rank order.
    A negative target is ignored and has loss 0; one past the vocabulary has loss NaN.
    `soft_cap` first makes each logit `soft_cap * tanh(logit / soft_cap)`, and `z_loss` adds that
    multiple of the square of their logsumexp. With `return_logsumexp`, the result is the pair
    `(loss, logsumexp)`, and both have a gradient.

    `overwrite_logits` lets backward write the gradient over the logits, to save their memory.
    """
    check_tensor("logits", logits)
    check_flag("return_logsumexp", return_logsumexp)
    check_flag("overwrite_logits", overwrite_logits)
    options = Loss(label_smoothing, z_loss, as_cap(soft_cap))
    overwrites = overwrite_logits and not torch.compiler.is_compiling()  # it plans the memory
    loss, logsumexp, _ = results_over_ranks(logits, as_words(target), options, group, overwrites)
    return (loss, logsumexp) if return_logsumexp else loss


def results_over_ranks(
    logits: Tensor,
    target: Tensor,
    loss: Loss,
    group: "dist.ProcessGroup | None",
    overwrites: bool = False,
) -> Results:
    shard, shards = shard_of(group)
    smoothing, z_loss, cap = loss
    terms = target, smoothing, shard, shards
    if shards == 1:
        return cross_entropy_forward(logits, *terms, z_loss, cap, overwrites)
    _, _, own = cross_entropy_forward(logits.detach(), *terms, z_loss, cap)
    return cross_entropy_merge(logits, *terms, gathered(own, group), z_loss, cap, overwrites)


class CrossEntropyForward(NamedTuple):
    logits: Tensor
    target: Tensor
    label_smoothing: float
    shard: int = 0
    shards: int = 1
    z_loss: float = 0.0
    soft_cap: float = NO_CAP
    overwrites: bool = False  # backward may, not this op

    @property
    def loss(self) -> Loss:
        return Loss(self.label_smoothing, self.z_loss, self.soft_cap)

    def part(self) -> Logits:
        words = self.logits.shape[-1]
        return Logits(self.logits, self.target, words * self.shard, words * self.shards, self.loss)

    def check(self) -> None:
        logits = self.logits
        check_rows("logits", logits)
        if logits.shape[-1] == 0:
            raise ValueError(f"logits has shape {list(logits.shape)}, but needs a word or more")
        check_like("target", self.target, logits.shape[:-1], torch.int64)
        check_range("shard", self.shard, 0, self.shards - 1)
        self.loss.check()

    def outputs(self) -> Results:
        """Allocates the results. With several shards, only the statistics are valid."""
        return empty_results(self.target, self.logits.dtype)

    def launch(self, launch: Launch, loss: Tensor, logsumexp: Tensor, stats: Tensor) -> None:
        self.part().launch_forward(launch, loss, logsumexp, stats)

    def formula(self) -> Results:
        return self.loss.of(self.target, self.part().statistics())

    def save(self, ctx: Any, loss: Tensor, logsumexp: Tensor, stats: Tensor) -> None:
        ctx.options = (self.label_smoothing, self.shard, self.shards, self.z_loss, self.soft_cap)
        ctx.overwrites = self.overwrites
        ctx.save_for_backward(self.logits, stats, self.target)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, dlogsumexp: Tensor | None) -> tuple[Tensor]:
        logits, stats, target = ctx.saved_tensors
        terms: Any = or_zeros(dloss, stats), dlogsumexp, stats, target, *ctx.options
        if not (ctx.overwrites and _is_last_backward() and logits.is_contiguous()):
            return (cross_entropy_backward(logits, *terms),)
        dlogits = logits.detach()
        cross_entropy_gradient_in_place(dlogits, *terms)
        torch.autograd.graph.increment_version(dlogits)  # another op that saved them then raises
        return (dlogits,)


def _is_last_backward() -> bool:
    """Says whether this backward pass is an eager one, after which none can need the logits."""
    is_recorded = torch.compiler.is_compiling() or torch.is_grad_enabled()
    return not is_recorded and not torch_private.backward_keeps_graph()


class CrossEntropyMerge(NamedTuple):
    """Combines the shards' statistics. It takes the logits only to give them their gradient."""

    logits: Tensor
    target: Tensor
    label_smoothing: float
    shard: int
    shards: int
    stats: Tensor
    z_loss: float = 0.0
    soft_cap: float = NO_CAP
    overwrites: bool = False

    def check(self) -> None:
        _forward_of(self).check()
        check_like("stats", self.stats, (self.shards, *self.target.shape, STATISTICS))

    def outputs(self) -> Results:
        return _forward_of(self).outputs()

    def formula(self) -> Results:
        return _forward_of(self).loss.of(self.target, merged(self.stats))

    def save(self, ctx: Any, loss: Tensor, logsumexp: Tensor, stats: Tensor) -> None:
        _forward_of(self)._replace(overwrites=self.overwrites).save(ctx, loss, logsumexp, stats)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, dlogsumexp: Tensor | None) -> tuple[Tensor]:
        return CrossEntropyForward.backward(ctx, dloss, dlogsumexp)


class CrossEntropyBackward(NamedTuple):
    logits: Tensor
    dloss: Tensor
    dlogsumexp: Tensor | None
    stats: Tensor  # over all shards
    target: Tensor
    label_smoothing: float
    shard: int = 0
    shards: int = 1
    z_loss: float = 0.0
    soft_cap: float = NO_CAP

    def check(self) -> None:
        _forward_of(self).check()
        dtype = working_dtype(self.logits.dtype)
        check_like("dloss", self.dloss, self.target.shape, dtype)
        check_like("dlogsumexp", self.dlogsumexp, self.target.shape, dtype)
        check_like("stats", self.stats, (*self.target.shape, STATISTICS), dtype)

    def outputs(self) -> Tensor:
        return empty_like(self.logits)

    def launch(self, launch: Launch, dx: Tensor) -> None:
        _forward_of(self).part().launch_backward(
            launch, self.dloss, self.dlogsumexp, self.stats, dx
        )

    def formula(self) -> Tensor:
        return _forward_of(self).part().gradient(self.dloss, self.dlogsumexp, self.stats)


class CrossEntropyGradient(NamedTuple):
    """Writes the result of CrossEntropyBackward over the logits, which must be contiguous."""

    logits: Tensor
    dloss: Tensor
    dlogsumexp: Tensor | None
    stats: Tensor
    target: Tensor
    label_smoothing: float
    shard: int
    shards: int
    z_loss: float
    soft_cap: float

    def check(self) -> None:
        CrossEntropyBackward(*self).check()
        if not self.logits.is_contiguous():
            raise ValueError("logits must be contiguous, to be overwritten")

    def outputs(self) -> Tensor:
        return self.logits.new_empty(0)  # every op has a result

    def fill(self, launch: Launch | None, _: Tensor) -> None:
        if launch is None:
            self.logits.copy_(CrossEntropyBackward(*self).formula())
        else:
            CrossEntropyBackward(*self).launch(launch.another(), self.logits)


def _forward_of(call: CrossEntropyMerge | CrossEntropyBackward) -> CrossEntropyForward:
    return CrossEntropyForward(
        logits=call.logits,
        target=call.target,
        label_smoothing=call.label_smoothing,
        shard=call.shard,
        shards=call.shards,
        z_loss=call.z_loss,
        soft_cap=call.soft_cap,
    )


cross_entropy_forward = define(CrossEntropyForward)
cross_entropy_merge = define(CrossEntropyMerge)
cross_entropy_backward = define(CrossEntropyBackward)
cross_entropy_gradient_in_place = define(CrossEntropyGradient, changes="logits")
