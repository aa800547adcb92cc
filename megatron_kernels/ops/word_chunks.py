"""The linear loss in four products, a chunk of the vocabulary at a time.

Forward keeps three numbers a token. Backward computes each chunk's logits again, and turns them
into their gradient where they lie. That needs no knowledge of the incoming gradient.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.ops.logits import (
    STATISTICS,
    Logits,
    Loss,
    Results,
    empty_results,
    merged,
    or_zeros,
)
from megatron_kernels.ops.products import ProductSum, add_product, multiply
from megatron_kernels.runtime.arguments import (
    check_dtype,
    check_like,
    check_range,
    check_rows,
    gradient_for,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define

_MOST_CHUNKS = 10  # more would save little memory, and cost launches
_LEAST_CHUNK = 1024  # so that a product still fills the device
_CHUNK_STEP = 128  # so that it has whole tiles


class LinearCrossEntropyForward(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    label_smoothing: float
    z_loss: float
    soft_cap: float
    shard: int
    shards: int
    shard_stats: Tensor | None  # from such a call on each shard; then this one only merges them
    main_grad: Tensor | None  # backward adds the gradient of `weight` to it

    @property
    def loss(self) -> Loss:
        return Loss(self.label_smoothing, self.z_loss, self.soft_cap)

    def check(self) -> None:
        hidden, weight = self.hidden, self.weight
        check_rows("hidden", hidden)
        check_dtype("weight", weight.dtype)
        if weight.dim() != 2 or weight.shape[1] != hidden.shape[-1] or weight.numel() == 0:
            raise ValueError(
                f"weight has shape {list(weight.shape)}, but must be [words, features], with a "
                f"word or more and the one or more features of hidden, {list(hidden.shape)}"
            )
        check_like("bias", self.bias, weight.shape[:1])
        check_like("target", self.target, hidden.shape[:-1], torch.int64)
        check_range("shard", self.shard, 0, self.shards - 1)
        check_like("shard_stats", self.shard_stats, (self.shards, *self.target.shape, STATISTICS))
        check_like("main_grad", self.main_grad, weight.shape, working_dtype(hidden.dtype))
        if self.main_grad is not None and not self.main_grad.is_contiguous():
            raise ValueError(
                f"main_grad has strides {self.main_grad.stride()}, but must be contiguous"
            )
        self.loss.check()

    def outputs(self) -> Results:
        """Allocates the results. Until all shards are merged, only the statistics are valid."""
        return empty_results(self.target, self.hidden.dtype)

    def fill(self, launch: Launch | None, loss: Tensor, logsumexp: Tensor, stats: Tensor) -> None:
        if self.shard_stats is not None:
            self.merge(self.shard_stats, loss, logsumexp, stats)
        elif launch is None:
            parts = torch.stack([logits.statistics() for _, _, logits in self.chunks()])
            self.merge(parts, loss, logsumexp, stats)
        else:
            for words, _, logits in self.chunks():
                logits.launch_forward(
                    launch.another(), loss, logsumexp, stats, merges=words.start > 0
                )

    def merge(self, parts: Tensor, loss: Tensor, logsumexp: Tensor, stats: Tensor) -> None:
        stats.copy_(merged(parts).view(stats.shape))
        for output, value in zip((loss, logsumexp), self.loss.of(self.target, stats), strict=False):
            output.copy_(value)

    def chunks(self) -> Iterator[tuple[slice, Tensor, Logits]]:
        """Yields each chunk's slice of words, its weight in the products' dtype, and its logits.

        Each chunk's logits overwrite those of the one before.
        """
        hidden = self.hidden.reshape(-1, self.weight.shape[1])
        target = self.target.flatten().contiguous()
        tokens, own_words = len(hidden), len(self.weight)
        size = chunk_size(own_words)
        memory = hidden.new_empty(tokens * size)
        for start in range(0, own_words, size):
            words = slice(start, start + size)
            weight = self.weight[words].to(hidden.dtype)
            x = memory[: tokens * len(weight)].view(tokens, len(weight))
            multiply(hidden, weight.T, x, None if self.bias is None else self.bias[words])
            first_word, vocabulary = own_words * self.shard + start, own_words * self.shards
            yield words, weight, Logits(x, target, first_word, vocabulary, self.loss)

    def save(self, ctx: Any, loss: Tensor, logsumexp: Tensor, stats: Tensor) -> None:
        ctx.options = (self.label_smoothing, self.z_loss, self.soft_cap, self.shard, self.shards)
        ctx.main_grad = self.main_grad  # others add to it meanwhile, which a saved tensor forbids
        ctx.save_for_backward(self.hidden, self.weight, self.bias, self.target, stats)

    @staticmethod
    def backward(
        ctx: Any, dloss: Tensor | None, dlogsumexp: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        hidden, weight, bias, target, stats = ctx.saved_tensors
        label_smoothing, z_loss, soft_cap, shard, shards = ctx.options
        adds = ctx.main_grad is not None
        op = linear_cross_entropy_backward_adding if adds else linear_cross_entropy_backward
        dhidden, dweight, dbias = op(
            hidden,
            weight,
            bias,
            target,
            label_smoothing,
            z_loss,
            soft_cap,
            shard,
            shards,
            or_zeros(dloss, stats),
            dlogsumexp,
            stats,
            wants_hidden=ctx.needs_input_grad[0],
            wants_weight=ctx.needs_input_grad[1],
            main_grad=ctx.main_grad,
        )
        return dhidden, None if adds else dweight, dbias


class LinearCrossEntropyBackward(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    label_smoothing: float
    z_loss: float
    soft_cap: float
    shard: int
    shards: int
    dloss: Tensor
    dlogsumexp: Tensor | None
    stats: Tensor  # over all shards
    wants_hidden: bool  # a gradient that is not wanted costs no product, and has no elements
    wants_weight: bool
    main_grad: Tensor | None

    def forward(self) -> LinearCrossEntropyForward:
        return LinearCrossEntropyForward(
            hidden=self.hidden,
            weight=self.weight,
            bias=self.bias,
            target=self.target,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            soft_cap=self.soft_cap,
            shard=self.shard,
            shards=self.shards,
            shard_stats=None,
            main_grad=self.main_grad,
        )

    def check(self) -> None:
        self.forward().check()
        dtype = working_dtype(self.hidden.dtype)
        check_like("dloss", self.dloss, self.target.shape, dtype)
        check_like("dlogsumexp", self.dlogsumexp, self.target.shape, dtype)
        check_like("stats", self.stats, (*self.target.shape, STATISTICS), dtype)

    def outputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return (
            gradient_for(self.hidden if self.wants_hidden else None, self.hidden),
            gradient_for(
                self.weight if self.wants_weight and self.main_grad is None else None, self.hidden
            ),
            gradient_for(self.bias, self.hidden),
        )

    def fill(self, launch: Launch | None, dhidden: Tensor, dweight: Tensor, dbias: Tensor) -> None:
        hidden = self.hidden.reshape(-1, self.weight.shape[1])
        dloss, stats = self.dloss.flatten().contiguous(), self.stats.reshape(-1, STATISTICS)
        dlogsumexp = None if self.dlogsumexp is None else self.dlogsumexp.flatten().contiguous()
        shares = ProductSum(dhidden.view(-1, hidden.shape[1]))
        for words, weight, logits in self.forward().chunks():
            dlogits = logits.x
            if launch is None:
                dlogits.copy_(logits.gradient(dloss, dlogsumexp, stats))
            else:
                logits.launch_backward(launch.another(), dloss, dlogsumexp, stats, dlogits)
            if self.wants_weight and self.main_grad is not None:
                add_product(self.main_grad[words], dlogits.T, hidden)
            elif self.wants_weight:
                multiply(dlogits.T, hidden, dweight[words])
            if self.bias is not None:
                dbias[words] = dlogits.sum(0)
            if self.wants_hidden:
                shares.add(dlogits, weight)
        shares.finish()


def chunk_size(count: int) -> int:
    """Returns how many of these words or tokens make a chunk."""
    steps = -(-count // (_MOST_CHUNKS * _CHUNK_STEP))
    return min(count, max(_LEAST_CHUNK, steps * _CHUNK_STEP))


linear_cross_entropy_forward = define(LinearCrossEntropyForward)
linear_cross_entropy_backward = define(LinearCrossEntropyBackward)
linear_cross_entropy_backward_adding = define(LinearCrossEntropyBackward, changes="main_grad")
