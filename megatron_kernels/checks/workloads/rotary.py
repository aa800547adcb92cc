"""The workloads of rotary embedding, alone and with the split and the QK norm."""

import math
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.checks.workloads.base import Drop, Dtypes, Inputs, Maker, Workload
from megatron_kernels.checks.workloads.layers import EPS, eager_norm

QUERIES_PER_GROUP = 4


def _tables(make: Maker, dtype: torch.dtype) -> Inputs:
    """Returns cos and sin, with positions on the first axis. An odd last feature is not rotated."""
    angles = make.uniform(make.shape[0], 1, 1, make.shape[-1] // 2 * 2) * 2 * math.pi
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def _rotary_inputs(make: Maker) -> Inputs:
    tables = _tables(make, make.dtypes.parameters)
    return {"x": make.x(), **tables}


def _eager_rotary(_: Drop, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    a, b = rotated.chunk(2, -1)
    return torch.cat([rotated * cos + torch.cat([-b, a], -1) * sin, rest], -1)


def _rotary_qk() -> Workload:
    """Returns the workload that rotates queries x and keys k.

    The third axis of k has one head, which all those of x share.
    """

    def inputs(make: Maker) -> Inputs:
        k = make.normal((*make.shape[:2], min(1, make.shape[2]), make.shape[3]), make.dtypes.x)
        return {**_rotary_inputs(make), "k": k.requires_grad_()}

    def fused(_: Dtypes, x: Tensor, cos: Tensor, sin: Tensor, k: Tensor) -> Any:
        return mk.rotary_embedding_qk(x, k, cos, sin)

    def eager(drop: Drop, x: Tensor, cos: Tensor, sin: Tensor, k: Tensor) -> Any:
        return _eager_rotary(drop, x, cos, sin), _eager_rotary(drop, k, cos, sin)

    passes = (2.25, 2.25)  # with the eight heads that are timed
    return Workload(
        "rotary_qk", "rotary", inputs, fused, eager, passes, "parameters", least_width=2
    )


def _split_qkv() -> Workload:
    """Returns the workload whose case shape is that of the keys."""
    heads = QUERIES_PER_GROUP + 2

    def inputs(make: Maker) -> Inputs:
        weights = {"q_weight": make.parameter(1), "k_weight": make.parameter(1)}
        tables = _tables(make, torch.promote_types(make.dtypes.x, torch.float32))
        return {"x": make.x(2, heads), **tables, **weights}

    def fused(_: Dtypes, x: Tensor, **others: Any) -> Any:
        return mk.split_qkv(x, QUERIES_PER_GROUP, eps=EPS, **others)

    def eager(drop: Drop, x: Tensor, cos: Tensor, sin: Tensor, **weights: Tensor) -> Any:
        q, k, v = x.unflatten(-1, (heads, -1)).split([QUERIES_PER_GROUP, 1, 1], -2)
        q, k = (
            _eager_rotary(drop, eager_norm(y.flatten(-3, -2), weights[name]), cos, sin).to(x.dtype)
            for y, name in ((q, "q_weight"), (k, "k_weight"))
        )
        return q, k, v.squeeze(-2).contiguous()

    name, passes = "split_qkv", (2 * heads, 3 * heads - 1)
    return Workload(
        name, name, inputs, fused, eager, passes, "parameters", least_width=2, model_width=128
    )


WORKLOADS = (
    Workload(
        "rotary",
        "rotary",
        _rotary_inputs,
        lambda _, x, cos, sin: mk.rotary_embedding(x, cos, sin),
        _eager_rotary,
        passes=(2, 2),
        mixes="parameters",
        least_width=2,
    ),
    _rotary_qk(),
    _split_qkv(),
)
