"""The linear loss in three products: forward also computes the gradients, by chunks of tokens.

That of `hidden` is scaled for each token afterwards. That of `weight` is a sum over the tokens, so
it needs their weights in advance, up to one factor. Backward checks them on the device.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_kernels.kernels import cross_entropy as kernels
from megatron_kernels.ops.cross_entropy import cross_entropy_gradient_in_place, results_over_ranks
from megatron_kernels.ops.logits import Logits, empty_results
from megatron_kernels.ops.products import add_product, multiply
from megatron_kernels.ops.word_chunks import LinearCrossEntropyForward, chunk_size
from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.arguments import check_storage, empty_like, gradient_for
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define

_ROUNDING = 4 * torch.finfo(torch.float32).eps  # by which a gradient may miss what was promised


def has_three_products(call: LinearCrossEntropyForward) -> bool:
    """Returns whether a call's gradients are wanted, and can be computed ahead."""
    hidden, weight = call.hidden, call.weight
    tensors = (hidden, weight, call.target)
    return (
        torch.is_grad_enabled()
        and (hidden.requires_grad or weight.requires_grad)
        and call.bias is None
        # In fp16, the logits' gradient underflows unless the loss scale is already in it.
        and hidden.dtype == weight.dtype in (torch.bfloat16, torch.float32)
        and all(t.layout is torch.strided and t.device == hidden.device for t in tensors)
        and hidden.numel() > 0
    )


class ThreeProducts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        call: LinearCrossEntropyForward,
        group: "dist.ProcessGroup | None",
        token_weights: Tensor,
        broken_promises: Tensor | None,
    ) -> Tensor:
        call.check()
        check_storage("hidden", hidden)
        check_storage("weight", weight)
        rows, target = hidden.reshape(-1, weight.shape[1]), call.target.flatten()
        promised = _normalised(token_weights.flatten(), target)
        loss, _, stats = empty_results(call.target, hidden.dtype)
        stats = stats.view(len(rows), -1)
        dhidden, dweight = (
            empty_like(tensor, torch.float32) if wanted else None
            for tensor, wanted in zip((rows, weight), ctx.needs_input_grad, strict=False)
        )
        options = (call.label_smoothing, call.shard, call.shards, call.z_loss, call.soft_cap)

        def take(tokens: slice) -> None:
            x = rows[tokens]
            logits = x.new_empty(len(x), len(weight))
            multiply(x, weight.T, logits)
            results = results_over_ranks(logits, target[tokens], call.loss, group)
            loss.view(-1)[tokens], _, stats[tokens] = results
            ones = loss.new_ones(len(x))
            dlogits = logits
            cross_entropy_gradient_in_place(
                logits, ones, None, stats[tokens], target[tokens], *options
            )
            if dhidden is not None:
                add_product(dhidden[tokens], dlogits, weight, overwrites=True)
            if dweight is not None:
                weighted = torch.mul(x, promised[tokens, None], out=empty_like(x))
                add_product(dweight, dlogits.T, weighted, overwrites=tokens.start == 0)

        size = chunk_size(len(rows))
        for start in range(0, len(rows), size):
            take(slice(start, start + size))
        ctx.options = (*call.loss, call.shard, call.shards)
        ctx.main_grad, ctx.broken_promises = call.main_grad, broken_promises
        ctx.save_for_backward(hidden, weight, target, stats, promised, dhidden, dweight)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, target, stats, promised, dhidden, dweight = ctx.saved_tensors
        dloss = dloss.flatten().masked_fill(target < 0, 0)
        if dhidden is not None:
            scaled = empty_like(dhidden, hidden.dtype)
            dhidden = torch.mul(dhidden, dloss[:, None], out=scaled).view(hidden.shape)
        if dweight is not None:
            rows = hidden.reshape(len(target), -1)
            dweight, broken = settle_weight_gradient(
                rows, weight, target, stats, dloss, promised, dweight, ctx.main_grad, *ctx.options
            )
            if ctx.broken_promises is not None and prebuild.state.recording is None:
                ctx.broken_promises.add_(broken)
        return dhidden, dweight if ctx.main_grad is None else None, None, None, None, None


def _normalised(token_weights: Tensor, target: Tensor) -> Tensor:
    """Returns finite weights, of which the largest is 1 or -1. Those of a mask round nothing."""
    weights = token_weights.float().masked_fill(target < 0, 0)
    return (weights / weights.abs().max()).nan_to_num(0)


class SettleWeightGradient(NamedTuple):
    """Scales the gradient that was computed ahead, or computes the right one if none will do."""

    hidden: Tensor
    weight: Tensor
    target: Tensor
    stats: Tensor
    dloss: Tensor
    promised: Tensor
    ahead: Tensor
    main_grad: Tensor | None
    label_smoothing: float
    z_loss: float
    soft_cap: float
    shard: int
    shards: int

    def forward(self) -> LinearCrossEntropyForward:
        options = (self.label_smoothing, self.z_loss, self.soft_cap, self.shard, self.shards)
        return LinearCrossEntropyForward(
            self.hidden, self.weight, None, self.target, *options, None, self.main_grad
        )

    def check(self) -> None:
        self.forward().check()

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Allocates the gradient, unless `main_grad` takes it, and whether the promise broke."""
        dweight = gradient_for(self.weight if self.main_grad is None else None, self.weight)
        return dweight, dweight.new_empty((), dtype=torch.bool)

    def fill(self, launch: Launch | None, dweight: Tensor, broken: Tensor) -> None:
        dloss, promised = self.dloss, self.promised
        largest = promised.abs().argmax(0, keepdim=True)
        factor = dloss.gather(0, largest) * promised.gather(0, largest)
        broken.copy_(~((dloss - factor * promised).abs() <= _ROUNDING * dloss.abs()).all())
        factor = factor.masked_fill(broken, 0)

        total = self.ahead * factor if self.main_grad is None else self.main_grad
        if self.main_grad is not None and prebuild.state.recording is None:
            total.addcmul_(self.ahead, factor)
        if launch is None:  # torch's products cannot be skipped, so they add zeros
            for words, _, logits in self.forward().chunks():
                logits.x.copy_(logits.gradient(dloss * broken, None, self.stats))
                add_product(total[words], logits.x.T, self.hidden)
        else:
            self.launch_redo(launch.another(), broken, total)
        if self.main_grad is None:
            dweight.copy_(total)

    def launch_redo(self, launch: Launch, needed: Tensor, total: Tensor) -> None:
        words, features = self.weight.shape
        hidden = Logits(
            self.hidden, self.target, words * self.shard, words * self.shards, self.forward().loss
        )
        params = kernels.RedoParams(
            needed=launch.values(needed),
            hidden=hidden.params(launch),
            weight=launch.matrix(self.weight, features),
            dloss=launch.values(self.dloss),
            stats=launch.values(self.stats),
            dweight=launch.side_rows(total),
            tokens=len(self.target),
            extras=hidden.extras(),
        )
        choices = kernels.RedoChoices(x=self.hidden.dtype)
        launch.run(kernels.REDO, choices, params, table="redo", rows=words, cols=features)


settle_weight_gradient = define(SettleWeightGradient, changes="main_grad")
