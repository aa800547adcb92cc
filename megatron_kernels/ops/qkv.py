"""The split of Q, K and V, the QK norm and rotary embedding, in one launch each way."""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.kernels import qkv as kernels
from megatron_kernels.ops.rotary import Rotary, check_tables
from megatron_kernels.runtime.arguments import (
    check_flag,
    check_like,
    check_range,
    check_rows,
    check_tensor,
    gradient_for,
    in_one_dtype,
    in_working_dtype,
    parameter_dtype,
    working_dtype,
)
from megatron_kernels.runtime.indexing import Axis, row_map
from megatron_kernels.runtime.launch import Launch, with_contiguous_rows
from megatron_kernels.runtime.operator import define

_MOST_QUERIES = 2**20
Three = tuple[Tensor, Tensor, Tensor]


def split_qkv(
    qkv: Tensor,
    queries_per_group: int,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    copy_values: bool = True,
) -> Three:
    """Splits `[..., groups, (queries_per_group + 2) * features]` into `(q, k, v)`.

    A group is its queries, a key and a value. Each result is `[..., heads, features]`. With the
    weights, each query and key gets `rms_norm`. They then get `rotary_embedding`, whose tables
    broadcast to the keys. With `copy_values=False`, `v` may be a view of `qkv`.
    """
    check_tensor("qkv", qkv)
    check_range("queries_per_group", queries_per_group, 1, _MOST_QUERIES)
    check_flag("copy_values", copy_values)
    check_tables(cos, sin)
    cos, sin = in_working_dtype("cos", cos, qkv.dtype), in_working_dtype("sin", sin, qkv.dtype)
    q_weight, k_weight = in_one_dtype(q_weight=q_weight, k_weight=k_weight)
    arguments = qkv, q_weight, k_weight, cos, sin, queries_per_group, eps, zero_centered
    if copy_values or torch.compiler.is_compiling():
        return split_qkv_forward(*arguments)
    return _SplitWithView.apply(*arguments)


class _SplitWithView(torch.autograd.Function):
    """Returns the values as a view, which an op may not do. Backward is still one launch."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Three:
        call = SplitQkvForward._make([*arguments, False])
        q, k, _ = split_qkv_forward(*call)
        v = call.qkv[..., call.qkv.shape[-1] - call.features :]
        call.save(ctx, q, k, v)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip_longest(SplitQkvForward.backward(ctx, *gradients), ctx.needs_input_grad)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


class SplitQkvForward(NamedTuple):
    qkv: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    queries_per_group: int
    eps: float
    zero_centered: bool
    copy_values: bool = True  # if not, `v` is empty

    @property
    def features(self) -> int:
        return self.qkv.shape[-1] // (self.queries_per_group + 2)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of q, k and v."""
        *tokens, groups, _ = self.qkv.shape
        return tuple((*tokens, groups * n, self.features) for n in (self.queries_per_group, 1, 1))

    def check(self) -> None:
        qkv, queries = self.qkv, self.queries_per_group
        check_rows("qkv", qkv, axes=2)
        check_range("queries_per_group", queries, 1, _MOST_QUERIES)
        if qkv.shape[-1] % (queries + 2):
            raise ValueError(
                f"qkv has shape {list(qkv.shape)}, but its last size must be a multiple of "
                f"queries_per_group + 2, which is {queries + 2}"
            )
        check_like("cos", self.cos, self.cos.shape, working_dtype(qkv.dtype))
        head = qkv.new_empty(()).expand(self.shapes[1])
        Rotary(head, self.cos, self.sin, False).check("a head of qkv")
        if (self.q_weight is None) != (self.k_weight is None):
            raise ValueError("q_weight and k_weight must both be given, or neither")
        check_like("q_weight", self.q_weight, (self.features,))
        check_like("k_weight", self.k_weight, (self.features,), self.choices().parameters)
        check_range("eps", self.eps, 0)

    def outputs(self) -> Three:
        (q, k, v), new = self.shapes, self.qkv.new_empty
        return new(q), new(k), new(v if self.copy_values else (0,))

    def launch(self, launch: Launch, q: Tensor, k: Tensor, v: Tensor) -> None:
        rows, (qkv, cos, sin) = _laid_out(launch, k, self.qkv, self.cos, self.sin)
        outputs = (launch.rows(q), launch.rows(k), launch.rows(v if self.copy_values else None))
        params = kernels.ForwardParams(rows, self.input(launch, qkv, cos, sin), *outputs)
        groups, cols = k.shape[:-1].numel(), self.features
        launch.run(kernels.FORWARD, self.choices(), params, table="qkv", rows=groups, cols=cols)

    def choices(self) -> kernels.Choices:
        return kernels.Choices(self.qkv.dtype, parameter_dtype(self.qkv.dtype, self.q_weight))

    def input(self, launch: Launch, qkv: Tensor | None, cos: Tensor, sin: Tensor) -> kernels.Input:
        half = cos.shape[-1] // 2
        launch.note_stride(half)
        return kernels.Input(
            x=launch.rows(qkv),
            cos=launch.side_rows(cos),
            sin=launch.side_rows(sin),
            weights=(launch.columns(self.q_weight), launch.columns(self.k_weight)),
            queries=self.queries_per_group,
            half=half,
            weight_offset=float(self.zero_centered or self.q_weight is None),
            inverse_cols=1 / self.features,
            eps=self.eps,
        )

    def heads(self) -> tuple[Tensor, ...]:
        """Returns the queries, keys and values, each as `[..., groups, heads, features]`."""
        heads = self.qkv.to(self.cos.dtype).unflatten(-1, (-1, self.features))
        return tuple(heads.split([self.queries_per_group, 1, 1], -2))

    def rstd(self, x: Tensor) -> Tensor:
        return (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def scale(self, weight: Tensor) -> Tensor:
        return weight.to(self.cos.dtype) + self.zero_centered

    def rotated(self, x: Tensor, transposed: bool = False) -> Tensor:
        return Rotary(x, self.cos[..., None, :], self.sin[..., None, :], transposed).formula()

    def formula(self) -> tuple[Tensor, Tensor, Tensor | None]:
        q, k, v = self.heads()
        if self.q_weight is not None and self.k_weight is not None:
            q = q * self.rstd(q) * self.scale(self.q_weight)
            k = k * self.rstd(k) * self.scale(self.k_weight)
        return self.rotated(q), self.rotated(k), v if self.copy_values else None

    def save(self, ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> None:
        ctx.shapes, ctx.options = (
            self.shapes,
            (self.queries_per_group, self.eps, self.zero_centered),
        )
        qkv = None if self.q_weight is None else self.qkv
        ctx.save_for_backward(qkv, self.q_weight, self.k_weight, self.cos, self.sin)

    @staticmethod
    def backward(ctx: Any, dq: Tensor | None, dk: Tensor | None, dv: Tensor | None) -> Three:
        given = next(dy for dy in (dq, dk, dv) if dy is not None)
        dq, dk, dv = (
            given.new_zeros(shape) if dy is None else dy
            for dy, shape in zip((dq, dk, dv), ctx.shapes, strict=True)
        )
        return split_qkv_backward(dq, dk, dv, *ctx.saved_tensors, *ctx.options)


class SplitQkvBackward(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    qkv: Tensor | None  # only the norm needs it
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor
    sin: Tensor
    queries_per_group: int
    eps: float
    zero_centered: bool

    @property
    def qkv_shape(self) -> tuple[int, ...]:
        return (*self.dk.shape[:-1], (self.queries_per_group + 2) * self.dk.shape[-1])

    def forward(self) -> SplitQkvForward:
        qkv = self.dk.new_empty(()).expand(self.qkv_shape) if self.qkv is None else self.qkv
        options = (self.queries_per_group, self.eps, self.zero_centered)
        return SplitQkvForward(qkv, self.q_weight, self.k_weight, self.cos, self.sin, *options)

    def check(self) -> None:
        forward = self.forward()
        forward.check()
        if self.qkv is None and self.q_weight is not None:
            raise ValueError("qkv must be given with q_weight")
        for name, shape in zip(("dq", "dk", "dv"), forward.shapes, strict=True):
            check_like(name, getattr(self, name), shape, forward.qkv.dtype)

    def outputs(self) -> Three:
        dqkv = self.dk.new_empty(self.qkv_shape)
        return dqkv, gradient_for(self.q_weight, dqkv), gradient_for(self.k_weight, dqkv)

    def launch(self, launch: Launch, dqkv: Tensor, dq_weight: Tensor, dk_weight: Tensor) -> None:
        forward, dq = self.forward(), self.dq.unflatten(-2, (-1, self.queries_per_group))
        rows, (qkv, cos, sin, dq, dk, dv) = _laid_out(
            launch,
            self.dk,
            dqkv if self.qkv is None else self.qkv,
            self.cos,
            self.sin,
            dq,
            self.dk,
            self.dv,
        )
        head_stride = dq.stride(-2) if self.queries_per_group > 1 else 0
        launch.note_stride(head_stride)
        params = kernels.BackwardParams(
            map=rows,
            in_=forward.input(launch, None if self.qkv is None else qkv, cos, sin),
            dq=launch.rows(dq),
            dk=launch.rows(dk),
            dv=launch.rows(dv),
            dq_head_stride=head_stride,
            dx=launch.rows(dqkv),
        )
        launch.run(
            kernels.BACKWARD,
            forward.choices(),
            params,
            table="qkv_backward",
            rows=dk.shape[:-1].numel(),
            cols=forward.features,
            sums=[launch.total(dq_weight), launch.total(dk_weight)],
        )

    def formula(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        forward = self.forward()
        q, k, v = forward.heads()

        def gradients(dy: Tensor, x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
            dnormed = forward.rotated(dy.reshape(x.shape), transposed=True)
            if weight is None:
                return dnormed, None
            rstd = forward.rstd(x)
            unit, g = x * rstd, dnormed * forward.scale(weight)
            dx = (g - unit * (g * unit).mean(-1, keepdim=True)) * rstd
            return dx, (dnormed * unit).flatten(0, -2).sum(0)

        dq, dq_weight = gradients(self.dq, q, self.q_weight)
        dk, dk_weight = gradients(self.dk, k, self.k_weight)
        return torch.cat([dq, dk, self.dv.reshape(v.shape)], -2), dq_weight, dk_weight


def _laid_out(
    launch: Launch, keys: Tensor, qkv: Tensor, cos: Tensor, sin: Tensor, *gradients: Tensor
) -> tuple[Any, list[Tensor]]:
    """Returns the map from a group to its places, and the tensors, copied if need be."""
    groups = keys.shape[:-1]
    tables = [table.contiguous().expand(*groups, -1) for table in (cos, sin)]  # so at equal strides
    tensors = [with_contiguous_rows(tensor) for tensor in (qkv, *tables, *gradients)]

    def layout() -> Any:
        mapped = [*tensors[:2], *tensors[3:]]
        axes = [Axis(n, tuple(t.stride(axis) for t in mapped)) for axis, n in enumerate(groups)]
        return row_map(axes[::-1], len(mapped))

    if (found := layout()) is None:
        tensors = [tensor.contiguous() for tensor in tensors]
        found = layout()
    launch.note_stride(found.common_stride)
    return found.struct, tensors


split_qkv_forward = define(SplitQkvForward)
split_qkv_backward = define(SplitQkvBackward)
