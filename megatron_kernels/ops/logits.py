"""What the two cross entropies share: the work on one part of the vocabulary's logits.

A part yields three statistics a row: its maximum, its sum of exponentials and its share of the
logit that the smoothed target expects. Those of all parts give the loss.
"""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels.kernels import cross_entropy as kernels
from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.arguments import (
    check_range,
    check_tensor,
    converted,
    empty_like,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch

STATISTICS = 3
NO_CAP = 0.0
_LEAST_CAP = 1e-30  # its inverse must be an fp32 number

Results = tuple[Tensor, Tensor, Tensor]  # each row's loss, logsumexp and statistics


class Loss(NamedTuple):
    """The options of the cross-entropy loss."""

    label_smoothing: float
    z_loss: float
    soft_cap: float

    def check(self) -> None:
        check_range("label_smoothing", self.label_smoothing, 0, 1)
        check_range("z_loss", self.z_loss, 0)
        check_range("soft_cap", self.soft_cap, 0)

    def of(self, target: Tensor, stats: Tensor) -> Results:
        """Returns each row's results, from the statistics of the whole vocabulary."""
        largest, total, expected = stats.unbind(-1)
        log_total = total.log()
        loss, logsumexp = largest - expected + log_total, largest + log_total
        if self.z_loss:
            loss = loss + self.z_loss * logsumexp.square()
        return loss.masked_fill(target < 0, 0), logsumexp, stats


class Logits(NamedTuple):
    x: Tensor
    target: Tensor
    first_word: int
    vocabulary: int
    loss: Loss

    def launch_forward(
        self, launch: Launch, loss: Tensor, logsumexp: Tensor, stats: Tensor, merges: bool = False
    ) -> None:
        """Launches the forward kernel. With `merges`, it adds to the statistics in `stats`."""
        params = kernels.ForwardParams(
            logits=self.params(launch),
            loss=launch.values(loss),
            logsumexp=launch.values(logsumexp),
            stats=launch.values(stats),
            extras=self.extras(),
            merges=merges,
        )
        choices, rows, cols = self._choices(merges), self.target.numel(), self.x.shape[-1]
        launch.run(kernels.FORWARD, choices, params, table="cross_entropy", rows=rows, cols=cols)

    def launch_backward(
        self, launch: Launch, dloss: Tensor, dlogsumexp: Tensor | None, stats: Tensor, dx: Tensor
    ) -> None:
        """Launches the kernel that writes the logits' gradient to `dx`, which may be `x` itself."""
        params = kernels.BackwardParams(
            logits=self.params(launch),
            dloss=launch.values(dloss),
            dlogsumexp=launch.values(dlogsumexp),
            stats=launch.values(stats),
            dx=launch.rows(dx),
            extras=self.extras(),
        )
        choices = self._choices(extended=dlogsumexp is not None)
        rows, cols = self.target.numel(), self.x.shape[-1]
        launch.run(kernels.BACKWARD, choices, params, table="one_input", rows=rows, cols=cols)

    def statistics(self) -> Tensor:
        x, weights = self._capped(), self._smoothed_target()
        largest = x.amax(-1)
        total = _exp_below(x, largest[..., None]).sum(-1)
        expected = (x * weights).masked_fill(weights == 0, 0).sum(-1)
        return torch.stack([largest, total, expected], -1)

    def gradient(self, dloss: Tensor, dlogsumexp: Tensor | None, stats: Tensor) -> Tensor:
        x, z_loss, cap = self._capped(), self.loss.z_loss, self.loss.soft_cap
        largest, total, _ = stats.split(1, -1)
        probabilities = _exp_below(x, largest) / total
        growth = 1 + 2 * z_loss * (largest + total.log()) if z_loss else 1
        unused = self.target[..., None] < 0
        dx = (probabilities * growth - self._smoothed_target()) * dloss[..., None]
        if dlogsumexp is not None:
            dx = dx.masked_fill(unused, 0) + probabilities * dlogsumexp[..., None]
            unused = unused & (dlogsumexp[..., None] == 0)
        if cap != NO_CAP:
            dx = dx * (1 - (x / cap).square())
        return dx.masked_fill(unused, 0)

    def _choices(self, extended: bool) -> kernels.Choices:
        extended = extended or self.loss.z_loss != 0 or self.loss.soft_cap != NO_CAP
        return kernels.Choices(x=self.x.dtype, extended=extended)

    def params(self, launch: Launch) -> kernels.Logits:
        return kernels.Logits(
            x=launch.matrix(self.x, self.x.shape[-1]),
            target=launch.values(self.target),
            first_word=self.first_word,
            vocabulary=self.vocabulary,
            on_target=1 - self.loss.label_smoothing,
            on_each=self.loss.label_smoothing / self.vocabulary,
        )

    def extras(self) -> kernels.Extras:
        cap = self.loss.soft_cap
        return kernels.Extras(
            z_loss=self.loss.z_loss,
            cap=cap,
            inverse_cap=0.0 if cap == NO_CAP else 1 / cap,
        )

    def _capped(self) -> Tensor:
        x, cap = self.x.to(working_dtype(self.x.dtype)), self.loss.soft_cap
        return x if cap == NO_CAP else cap * (x / cap).tanh()

    def _smoothed_target(self) -> Tensor:
        """Returns the smoothed target distribution over this part of the vocabulary."""
        smoothing, target = self.loss.label_smoothing, self.target[..., None]
        words = torch.arange(self.x.shape[-1], device=target.device) + self.first_word
        hit = (words == target).to(working_dtype(self.x.dtype))
        weights = hit * (1 - smoothing) + smoothing / self.vocabulary
        return weights.masked_fill(target >= self.vocabulary, math.nan)


def empty_results(target: Tensor, dtype: torch.dtype) -> Results:
    """Allocates the results for logits of this dtype."""
    loss = empty_like(target, working_dtype(dtype))
    return loss, torch.empty_like(loss), loss.new_empty((*loss.shape, STATISTICS))


def or_zeros(dloss: Tensor | None, stats: Tensor) -> Tensor:
    """Returns the loss's gradient, which autograd leaves out if only the logsumexp was used."""
    return stats.new_zeros(stats.shape[:-1]) if dloss is None else dloss


def merged(stats: Tensor) -> Tensor:
    """Combines the statistics of parts, stacked on the first axis, into those of the whole."""
    maxima, sums, expected = stats.unbind(-1)
    largest = maxima.amax(0)
    total = (sums * _exp_below(maxima, largest)).sum(0)
    return torch.stack([largest, total, expected.sum(0)], -1)


def _exp_below(x: Tensor, largest: Tensor) -> Tensor:
    return (x - largest.masked_fill(largest == -math.inf, 0)).exp()


# The public functions' arguments, as the ops take them.


def as_words(target: Tensor) -> Tensor:
    check_tensor("target", target)
    narrow = target.dtype in (torch.int32, torch.int16, torch.int8, torch.uint8)
    return converted("target", target, torch.int64) if narrow else target


def as_cap(soft_cap: float | None) -> float:
    if soft_cap is None:
        return NO_CAP
    check_range("soft_cap", soft_cap, _LEAST_CAP)
    return soft_cap


def shard_of(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """Returns which part of the vocabulary this rank holds, and the number of parts."""
    if group is None:
        return 0, 1
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a process group or None, not {type(group).__name__}")
    return dist.get_rank(group), dist.get_world_size(group)


def gathered(own: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """Returns every rank's statistics, stacked.

    It uses one all-reduce, which every backend has; Megatron's own loss needs three.
    """
    shard, shards = shard_of(group)
    stats = own.new_zeros(shards, *own.shape)
    stats[shard] = own
    add_over_ranks(stats, group)
    return stats


def add_over_ranks(tensor: Tensor, group: "dist.ProcessGroup | None") -> None:
    if torch.compiler.is_compiling() or prebuild.state.recording is None:
        dist.all_reduce(tensor, group=group)
