"""Cross entropy straight from 16-bit logits, which may be sharded by vocabulary."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.arguments import (
    check_like,
    check_range,
    check_rows,
    check_tensor,
    empty_like,
    working_dtype,
)
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The fp32 loss of each target, as `F.cross_entropy` over the last axis of `logits`.

    With `group`, each of its ranks holds an equal part of the vocabulary, in rank order.
    A negative target is ignored and has loss 0; one past the vocabulary has loss NaN.
    """
    check_tensor("logits", logits)
    check_tensor("target", target)
    check_rows("logits", logits)
    if target.dtype in (torch.int32, torch.int16, torch.int8, torch.uint8):
        target = target.long()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or None, not {type(group).__name__}")
    if group is None or dist.get_world_size(group) == 1:
        return cross_entropy_forward(logits, target, label_smoothing)[0]

    shard, shards = dist.get_rank(group), dist.get_world_size(group)
    _, own = cross_entropy_forward(logits.detach(), target, label_smoothing, shard, shards)
    # Gathered by a sum, which every backend has. It is one collective where Megatron has three.
    stats = own.new_zeros(shards, *own.shape)
    stats[shard] = own
    if torch.compiler.is_compiling() or prebuild.state.recording is None:
        dist.all_reduce(stats, group=group)
    return cross_entropy_merge(logits, target, label_smoothing, shard, shards, stats)[0]


_LOGITS_FIELDS = "Pq P qq ff"
_FORWARD = Kernel(
    "cross_entropy_forward",
    "common/cross_entropy.h",
    "CrossEntropyForward<{0}, {S}>",
    f"{_LOGITS_FIELDS} PP",
)
_BACKWARD = Kernel(
    "cross_entropy_backward",
    "common/cross_entropy.h",
    "CrossEntropyBackward<{0}, {S}>",
    f"{_LOGITS_FIELDS} PPP",
)


class CrossEntropyForward(NamedTuple):
    logits: Tensor
    target: Tensor
    label_smoothing: float
    shard: int = 0
    shards: int = 1

    def check(self) -> None:
        logits = self.logits
        check_rows("logits", logits)
        if logits.shape[-1] == 0:
            raise ValueError(f"logits has shape {list(logits.shape)}, but needs a word or more")
        check_like("target", self.target, logits.shape[:-1], torch.int64)
        check_range("label_smoothing", self.label_smoothing, 0, 1)
        check_range("shard", self.shard, 0, self.shards - 1)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """The loss, and each row's maximum, sum of exponentials and expected logit."""
        loss = empty_like(self.target, working_dtype(self.logits.dtype))
        return loss, loss.new_empty((*loss.shape, 3))

    def launch(self, launch: Launch, loss: Tensor, stats: Tensor) -> None:
        fields = (*self.fields(launch), loss.data_ptr(), stats.data_ptr())
        choices, cols = (self.logits.dtype,), self.logits.shape[-1]
        launch.run(_FORWARD, "cross_entropy", choices, loss.numel(), cols, *fields)

    def fields(self, launch: Launch) -> tuple[float, ...]:
        cols, smoothing = self.logits.shape[-1], self.label_smoothing
        vocabulary = cols * self.shards
        return (
            *launch.matrix(self.logits, cols),
            launch.values(self.target),
            cols * self.shard,
            vocabulary,
            1 - smoothing,
            smoothing / vocabulary,
        )

    def formula(self) -> tuple[Tensor, Tensor]:
        x, weights = self.logits.to(working_dtype(self.logits.dtype)), self.smoothed_target()
        largest = x.amax(-1)
        total = _exp_below(x, largest[..., None]).sum(-1)
        expected = (x * weights).masked_fill(weights == 0, 0).sum(-1)
        return _loss_and_stats(self.target, largest, total, expected)

    def smoothed_target(self) -> Tensor:
        """This shard's part of the distribution."""
        cols, smoothing, target = (
            self.logits.shape[-1],
            self.label_smoothing,
            self.target[..., None],
        )
        words = torch.arange(cols, device=target.device) + cols * self.shard
        hit = (words == target).to(working_dtype(self.logits.dtype))
        weights = hit * (1 - smoothing) + smoothing / (cols * self.shards)
        return weights.masked_fill(target >= cols * self.shards, math.nan)

    def save(self, ctx: Any, loss: Tensor, stats: Tensor) -> None:
        ctx.settings = self[2:]
        ctx.save_for_backward(self.logits, stats, self.target)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor]:
        logits, stats, target = ctx.saved_tensors
        return (cross_entropy_backward(logits, dloss, stats, target, *ctx.settings),)


class CrossEntropyMerge(NamedTuple):
    """Combines the shards' statistics. It takes the logits only to give them their gradient."""

    logits: Tensor
    target: Tensor
    label_smoothing: float
    shard: int
    shards: int
    stats: Tensor

    def forward(self) -> CrossEntropyForward:
        return CrossEntropyForward(*self[:5])

    def check(self) -> None:
        self.forward().check()
        check_like("stats", self.stats, (self.shards, *self.target.shape, 3))

    def outputs(self) -> tuple[Tensor, Tensor]:
        return self.forward().outputs()

    def formula(self) -> tuple[Tensor, Tensor]:
        maxima, sums, expected = self.stats.unbind(-1)
        largest = maxima.amax(0)
        total = (sums * _exp_below(maxima, largest)).sum(0)
        return _loss_and_stats(self.target, largest, total, expected.sum(0))

    def save(self, ctx: Any, loss: Tensor, stats: Tensor) -> None:
        self.forward().save(ctx, loss, stats)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor]:
        return CrossEntropyForward.backward(ctx, dloss)


class CrossEntropyBackward(NamedTuple):
    logits: Tensor
    dloss: Tensor
    stats: Tensor  # over all shards
    target: Tensor
    label_smoothing: float
    shard: int = 0
    shards: int = 1

    def forward(self) -> CrossEntropyForward:
        return CrossEntropyForward(self.logits, *self[3:])

    def check(self) -> None:
        self.forward().check()
        dtype = working_dtype(self.logits.dtype)
        check_like("dloss", self.dloss, self.target.shape, dtype)
        check_like("stats", self.stats, (*self.target.shape, 3), dtype)

    def outputs(self) -> Tensor:
        return empty_like(self.logits)

    def launch(self, launch: Launch, dx: Tensor) -> None:
        launch.run(
            _BACKWARD,
            "one_input",
            (dx.dtype,),
            self.target.numel(),
            dx.shape[-1],
            *self.forward().fields(launch),
            launch.values(self.dloss),
            launch.values(self.stats),
            launch.rows(dx),
        )

    def formula(self) -> Tensor:
        largest, total, _ = self.stats.split(1, -1)
        probabilities = _exp_below(self.logits.to(total.dtype), largest) / total
        dx = (probabilities - self.forward().smoothed_target()) * self.dloss[..., None]
        return dx.masked_fill(self.target[..., None] < 0, 0)


def _exp_below(x: Tensor, largest: Tensor) -> Tensor:
    return (x - largest.masked_fill(largest == -math.inf, 0)).exp()


def _loss_and_stats(
    target: Tensor, largest: Tensor, total: Tensor, expected: Tensor
) -> tuple[Tensor, Tensor]:
    loss = (largest - expected + total.log()).masked_fill(target < 0, 0)
    return loss, torch.stack([largest, total, expected], -1)


cross_entropy_forward = define(CrossEntropyForward)
cross_entropy_merge = define(CrossEntropyMerge)
cross_entropy_backward = define(CrossEntropyBackward)
