"""Scaled softmax, with a mask, the causal rule and dropout."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.kernels import softmax as kernels
from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.arguments import (
    FP32_MAX,
    check_broadcasts,
    check_constant,
    check_like,
    check_range,
    check_rows,
    check_storage,
    check_tensor,
    empty_like,
    working_dtype,
)
from megatron_kernels.runtime.indexing import Axis, RowMap, row_map
from megatron_kernels.runtime.kernel import Choices, Kernel
from megatron_kernels.runtime.launch import Launch, with_contiguous_rows
from megatron_kernels.runtime.operator import define

Strides = tuple[int, ...]

# From this width, rows are far enough apart that their order costs nothing in memory.
_REORDERED_COLS = 1024
_LEAST_SCALE = 1e-30  # a smaller scale takes the ragged kernels; it must be positive in fp32


def scaled_masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    scale: float | Tensor = 1.0,
    *,
    causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(softmax(x * scale))` over the keys of the last axis that are not hidden.

    True in `mask`, which broadcasts to `x`, hides a key. With `causal`, query i of sq sees keys up
    to i + sk - sq. Hidden keys get exactly 0, and so does a row with no visible key.
    """
    check_tensor("x", x)
    factor = None
    if isinstance(scale, Tensor):
        if scale.dim() or scale.is_complex():
            raise ValueError(
                f"scale is a {scale.dtype} tensor of shape {list(scale.shape)}, "
                "but must be a number or a real 0-d tensor"
            )
        check_constant("scale", scale)
        if not torch.compiler.is_compiling():
            check_storage("scale", scale)
        # Reading a GPU tensor's value here would stall the stream, so the kernel does it.
        if scale.device == x.device or torch.compiler.is_compiling():
            factor = scale.to(x.device, working_dtype(x.dtype))
            scale = 1.0
        else:
            scale = float(scale)
    seed = dropout.draw_seed("dropout_p", dropout_p, x.device)
    y, _stats = softmax_forward(x, mask, scale, causal, dropout_p, seed, factor)
    return y


class SoftmaxForward(NamedTuple):
    x: Tensor
    mask: Tensor | None
    scale: float
    causal: bool
    p: float
    seed: Tensor | None
    factor: Tensor | None = None  # multiplies the scale

    def check(self) -> None:
        x, mask = self.x, self.mask
        check_rows("x", x, 2 if self.causal else 1)
        if mask is not None:
            if mask.dtype not in (torch.bool, torch.uint8):
                raise TypeError(f"mask is {mask.dtype}, but must be bool or uint8; True hides")
            check_broadcasts("mask", mask, x.shape)
        check_range("scale", self.scale, -FP32_MAX)
        check_like("scale", self.factor, (), working_dtype(x.dtype))
        dropout.check(self.p, self.seed)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Allocates y and, with dropout, each row's maximum and 1 / sum."""
        shape = (0,) if self.seed is None else (*self.x.shape[:-1], 2)
        return empty_like(self.x), self.x.new_empty(shape, dtype=working_dtype(self.x.dtype))

    def launch(self, launch: Launch, y: Tensor, stats: Tensor) -> None:
        masked, drops = self.mask is not None, self.seed is not None
        table = "softmax_dropout" if drops else "masked_softmax" if masked else "softmax"
        choices = kernels.ForwardChoices(x=y.dtype, masked=masked, dropout=drops)
        self.run(launch, kernels.FORWARD, choices, table, out=y, stats=stats)

    def run(
        self,
        launch: Launch,
        kernel: Kernel[Choices, kernels.Params],
        choices: Choices,
        table: str,
        out: Tensor,
        stats: Tensor | None = None,
        dy: Tensor | None = None,
    ) -> None:
        """Launches one of the three softmax kernels, which all take the same arguments."""
        shape, cols = out.shape, out.shape[-1]
        x = with_contiguous_rows(self.x)
        dy = None if dy is None else with_contiguous_rows(dy)
        mask = None if self.mask is None else self.mask.expand(shape)
        layout = _layout(shape, self.causal, x.stride(), _strides(mask), _strides(dy))
        if layout is None:
            x, mask, dy = x.contiguous(), _contiguous(mask), _contiguous(dy)
            layout = _layout(shape, self.causal, x.stride(), _strides(mask), _strides(dy))
        assert layout is not None
        launch.note_stride(layout.common_stride)
        mask_step = 1 if mask is None else mask.stride(-1)
        if mask_step != 1 or self.factor is not None or self.scale < _LEAST_SCALE:
            launch.require_ragged()
        params = kernels.Params(
            map=layout.struct,
            in_=launch.rows(x),
            mask=launch.side_rows(mask),
            dy=launch.rows(dy),
            out=launch.rows(out),
            stats=launch.values(stats),
            mask_step=mask_step,
            first_visible=cols - shape[-2] + 1 if self.causal else cols,
            dropout=dropout.params(launch, self.p, self.seed),
            factor=launch.values(self.factor),
            scale=self.scale,
        )
        launch.run(kernel, choices, params, table=table, rows=out.numel() // cols, cols=cols)

    def formula(self) -> tuple[Tensor, Tensor | None]:
        probabilities, stats = self.probabilities()
        y = dropout.formula(probabilities, self.p, self.seed)
        return y, None if self.seed is None else stats

    def probabilities(self) -> tuple[Tensor, Tensor]:
        hidden, scale = self.hidden(), self.scale_tensor()
        scores = (self.x.to(scale.dtype) * scale.sign()).masked_fill(hidden, -math.inf)
        largest = scores.amax(-1, keepdim=True)
        largest = largest.masked_fill(largest == -math.inf, 0)
        exponentials = ((scores - largest) * scale.abs().masked_fill(scale == 0, 1)).exp()
        total = exponentials.sum(-1, keepdim=True)
        inverse = total.reciprocal().masked_fill(total == 0, 0)
        return (exponentials * inverse).masked_fill(hidden, 0), torch.cat([largest, inverse], -1)

    def hidden(self) -> Tensor:
        x = self.x
        hidden = x.new_zeros((), dtype=torch.bool) if self.mask is None else self.mask.bool()
        if self.causal:
            queries, keys = x.shape[-2:]
            hidden = hidden | hidden.new_ones(queries, keys).triu(keys - queries + 1)
        return hidden

    def scale_tensor(self) -> Tensor:
        scale = self.x.new_full((), self.scale, dtype=working_dtype(self.x.dtype))
        return scale if self.factor is None else scale * self.factor

    def save(self, ctx: Any, y: Tensor, stats: Tensor) -> None:
        ctx.options = (self.scale, self.causal, self.p)
        if self.seed is None:
            ctx.save_for_backward(self.factor, y)
        else:
            ctx.save_for_backward(self.factor, self.x, self.mask, self.seed, stats)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor]:
        scale, causal, p = ctx.options
        factor, *saved = ctx.saved_tensors
        if len(saved) == 1:
            return (softmax_backward(dy, saved[0], scale, causal, factor),)
        x, mask, seed, stats = saved
        return (softmax_dropout_backward(dy, stats, x, mask, scale, causal, p, seed, factor),)


class SoftmaxBackward(NamedTuple):
    dy: Tensor
    y: Tensor
    scale: float
    causal: bool
    factor: Tensor | None = None

    def like_forward(self) -> SoftmaxForward:
        return SoftmaxForward(
            self.y, None, self.scale, self.causal, p=0.0, seed=None, factor=self.factor
        )

    def check(self) -> None:
        self.like_forward().check()
        check_like("dy", self.dy, self.y.shape, self.y.dtype)

    def outputs(self) -> Tensor:
        return empty_like(self.dy)

    def launch(self, launch: Launch, dx: Tensor) -> None:
        table = "causal_softmax_backward" if self.causal else "softmax_backward"
        choices = kernels.BackwardChoices(x=dx.dtype)
        self.like_forward().run(launch, kernels.BACKWARD, choices, table, out=dx, dy=self.dy)

    def formula(self) -> Tensor:
        forward = self.like_forward()
        scale = forward.scale_tensor()
        probabilities = self.y.to(scale.dtype).masked_fill(forward.hidden(), 0)
        return _gradient(probabilities, self.dy.to(scale.dtype), scale)


class SoftmaxDropoutBackward(NamedTuple):
    dy: Tensor
    stats: Tensor
    x: Tensor
    mask: Tensor | None
    scale: float
    causal: bool
    p: float
    seed: Tensor
    factor: Tensor | None = None

    def forward(self) -> SoftmaxForward:
        return SoftmaxForward(
            self.x, self.mask, self.scale, self.causal, self.p, self.seed, self.factor
        )

    def check(self) -> None:
        self.forward().check()
        check_like("dy", self.dy, self.x.shape, self.x.dtype)
        check_like("stats", self.stats, (*self.x.shape[:-1], 2), working_dtype(self.x.dtype))

    def outputs(self) -> Tensor:
        return empty_like(self.dy)

    def launch(self, launch: Launch, dx: Tensor) -> None:
        kernel, table = kernels.DROPOUT_BACKWARD, "softmax_dropout_backward"
        choices = kernels.DropoutBackwardChoices(x=dx.dtype, masked=self.mask is not None)
        self.forward().run(launch, kernel, choices, table, out=dx, stats=self.stats, dy=self.dy)

    def formula(self) -> Tensor:
        forward = self.forward()
        scale = forward.scale_tensor()
        dprobabilities = dropout.formula(self.dy.to(scale.dtype), self.p, self.seed)
        return _gradient(forward.probabilities()[0], dprobabilities, scale)


def _gradient(probabilities: Tensor, dprobabilities: Tensor, scale: Tensor) -> Tensor:
    unseen = probabilities == 0
    centred = dprobabilities.masked_fill(unseen, 0)
    for _ in range(2):  # in a peaked row the first subtraction cancels, and the second mends that
        centred = centred - (probabilities * centred).sum(-1, keepdim=True)
    return (probabilities * centred * scale).masked_fill(unseen, 0)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _strides(tensor: Tensor | None) -> Strides | None:
    return None if tensor is None else tensor.stride()


@functools.lru_cache(maxsize=256)
def _layout(
    shape: tuple[int, ...], causal: bool, x: Strides, mask: Strides | None, dy: Strides | None
) -> RowMap | None:
    """Returns the row map for these strides, or None if they need too many axes.

    Beside the tensors' offsets, the map gives each row's place in the output and its query.
    """
    reorders = mask is not None and shape[-1] >= _REORDERED_COLS
    sharing_mask, others, rows = [], [], 1
    for index in reversed(range(len(shape) - 1)):
        is_query = causal and index == len(shape) - 2
        mask_stride = mask[index] if mask else 0
        strides = (x[index], mask_stride, dy[index] if dy else 0)
        axis = Axis(shape[index], strides, counters=(rows, int(is_query)))
        rows *= shape[index]
        if reorders and mask_stride == 0 and not is_query:
            sharing_mask.append(axis)
        else:
            others.append(axis)
    # Heads that share a row of the mask run together, so that it is still in cache.
    return row_map(sharing_mask + others, kernels.OPERANDS)


softmax_forward = define(SoftmaxForward)
softmax_backward = define(SoftmaxBackward)
softmax_dropout_backward = define(SoftmaxDropoutBackward)
