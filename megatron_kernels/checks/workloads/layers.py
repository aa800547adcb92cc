"""The workloads of softmax, norms, activations and the residual sum."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.checks.workloads.base import Drop, Dtypes, Inputs, Maker, Workload
from megatron_kernels.ops.activation import ACTIVATIONS

DROPOUT_P = 0.1
SCALE = 0.25
EPS = 1e-5


def _softmax(name: str, masked: bool, causal: bool, drops: bool) -> Workload:
    def inputs(make: Maker) -> Inputs:
        return {"x": make.x(spread=8), **({"mask": make.mask()} if masked else {})}

    def fused(_: Dtypes, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return mk.scaled_masked_softmax(x, mask, SCALE, causal=causal, dropout_p=DROPOUT_P * drops)

    def eager(drop: Drop, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if causal:
            queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
            future = keys > queries[:, None] + len(keys) - len(queries)
            mask = future if mask is None else mask | future
        if mask is None:
            return drop(torch.softmax(x * SCALE, -1))
        y = torch.softmax((x * SCALE).masked_fill(mask, torch.finfo(x.dtype).min), -1)
        return drop(y.masked_fill(mask, 0))

    return Workload(name, "softmax", inputs, fused, eager, (2, 3), causal=causal, drops=drops)


def eager_norm(x: Tensor, weight: Tensor, norm_bias: Tensor | None = None) -> Tensor:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    if norm_bias is None:
        return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), EPS)
    return F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), norm_bias.to(dtype), EPS)


def _norm_parameters(make: Maker, rms: bool) -> Inputs:
    return {"weight": make.parameter(1), **({} if rms else {"norm_bias": make.parameter(0)})}


def _norm(op: str, from_output: bool) -> Workload:
    def inputs(make: Maker) -> Inputs:
        return {"x": make.x(spread=2), **_norm_parameters(make, op == "rms_norm")}

    def fused(dtypes: Dtypes, x: Tensor, **parameters: Tensor) -> Tensor:
        options = {"eps": EPS, "out_dtype": dtypes.other, "memory_efficient": from_output}
        return getattr(mk, op)(x, x.shape[-1], *parameters.values(), **options)

    def eager(_: Drop, x: Tensor, **parameters: Tensor) -> Tensor:
        return eager_norm(x, **parameters)

    name = f"{op}_from_output" if from_output else op
    return Workload(name, op, inputs, fused, eager, (2, 3), mixes="parameters other")


def _activation(name: str, op: str, fused: Any, eager: Any, parts: int, like: str = "") -> Workload:
    return Workload(
        name,
        op,
        lambda make: {"x": make.x(2, parts), "bias": make.parameter(0, parts)},
        lambda _, x, bias: fused(x, bias),
        lambda _, x, bias: eager(x + bias),
        passes=(1 + parts, 1 + 2 * parts),
        mixes="parameters",
        like=like,
    )


def _gated(activation: str) -> Workload:
    def eager(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return ACTIVATIONS[activation].value(a) * b

    if activation == "silu":
        return _activation("swiglu", "swiglu", mk.swiglu, eager, 2)
    fused = partial(mk.gated_activation, activation=activation)
    return _activation(f"gated_{activation}", "gated_activation", fused, eager, 2, like="swiglu")


def _dropout_add(norm: str = "", from_output: bool = False) -> Workload:
    op = f"bias_dropout_add_{norm}".rstrip("_")

    def inputs(make: Maker) -> Inputs:
        residual = make.x(dtype=torch.promote_types(make.dtypes.x, make.dtypes.other))
        parameters = _norm_parameters(make, norm == "rms_norm") if norm else {}
        return {"x": make.x(), "bias": make.parameter(0), "residual": residual, **parameters}

    def normed_dtype(x: Tensor, bias: Tensor, residual: Tensor) -> torch.dtype:
        """Returns the dtype of the norm's output: the parameters' if the residual is fp32.

        That covers autocast, which leaves all but x in fp32.
        """
        return bias.dtype if residual.dtype == torch.float32 else x.dtype

    def fused(_: Dtypes, x: Tensor, bias: Tensor, residual: Tensor, **parameters: Tensor) -> Any:
        options = (
            {**parameters, "eps": EPS, "out_dtype": normed_dtype(x, bias, residual)} if norm else {}
        )
        saving = {"memory_efficient": True} if from_output else {}
        return getattr(mk, op)(x, bias, residual, DROPOUT_P, **options, **saving)

    def eager(drop: Drop, x: Tensor, bias: Tensor, residual: Tensor, **parameters: Tensor) -> Any:
        total = (residual + drop(x + bias)).to(residual.dtype)
        if not norm:
            return total
        return eager_norm(total, **parameters).to(normed_dtype(x, bias, residual)), total

    passes = (4, 5) if norm else (3, 2)
    name = f"{op}_from_output" if from_output else op
    return Workload(name, op, inputs, fused, eager, passes, "parameters other", drops=True)


_GELU_ERF = partial(mk.bias_gelu, approximate="none")
WORKLOADS = (
    _softmax("causal_softmax", masked=False, causal=True, drops=False),
    _softmax("masked_softmax", masked=True, causal=False, drops=False),
    _softmax("plain_softmax", masked=False, causal=False, drops=False),
    _softmax("causal_masked_softmax", masked=True, causal=True, drops=False),
    _softmax("causal_softmax_dropout", masked=False, causal=True, drops=True),
    _softmax("masked_softmax_dropout", masked=True, causal=False, drops=True),
    _norm("layer_norm", from_output=False),
    _norm("layer_norm", from_output=True),
    _norm("rms_norm", from_output=False),
    _norm("rms_norm", from_output=True),
    _activation("bias_gelu", "bias_gelu", mk.bias_gelu, partial(F.gelu, approximate="tanh"), 1),
    _activation("bias_gelu_erf", "bias_gelu", _GELU_ERF, F.gelu, 1, like="bias_gelu"),
    *map(_gated, ACTIVATIONS),
    _dropout_add(),
    _dropout_add("layer_norm"),
    _dropout_add("layer_norm", from_output=True),
    _dropout_add("rms_norm"),
)
