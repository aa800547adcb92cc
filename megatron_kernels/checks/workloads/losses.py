"""The workloads of cross entropy, with and without the output layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.checks.workloads.base import Drop, Dtypes, Inputs, Maker, Workload

LABEL_SMOOTHING = 0.1
FEATURES = 64  # of the output layer: so few that the logits, not the products, take the time


def _target(make: Maker) -> Tensor:
    return (make.uniform(*make.shape[:-1]) * make.shape[-1]).long().clamp(max=make.shape[-1] - 1)


def _eager_loss(x: Tensor, target: Tensor, z_loss: float = 0, soft_cap: float = 0) -> Tensor:
    logits = x.flatten(0, -2).to(torch.promote_types(x.dtype, torch.float32))
    if soft_cap:
        logits = soft_cap * torch.tanh(logits / soft_cap)
    smoothing = LABEL_SMOOTHING
    loss = F.cross_entropy(logits, target.flatten(), reduction="none", label_smoothing=smoothing)
    if z_loss:
        loss = loss + z_loss * logits.logsumexp(-1).square()
    return loss.view(target.shape)


def _cross_entropy(name: str, like: str = "", **options: Any) -> Workload:
    return Workload(
        name,
        "cross_entropy",
        lambda make: {"x": make.x(spread=3), "target": _target(make)},
        lambda _, x, target: mk.vocab_parallel_cross_entropy(x, target, LABEL_SMOOTHING, **options),
        lambda _, x, target: _eager_loss(x, target, **options),
        passes=(1, 2),
        like=like,
    )


def _output_layer(make: Maker, features: int) -> Inputs:
    x = make.normal((*make.shape[:-1], features), make.dtypes.x)
    weight = make.normal((make.shape[-1], features), make.dtypes.parameters).mul_(features**-0.5)
    return {"x": x.requires_grad_(), "weight": weight.requires_grad_()}


def _linear_cross_entropy() -> Workload:
    """Returns the workload of linear_cross_entropy, whose case shape is that of the logits."""

    def inputs(make: Maker) -> Inputs:
        return {**_output_layer(make, FEATURES), "bias": make.parameter(0), "target": _target(make)}

    def fused(_: Dtypes, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        return mk.linear_cross_entropy(x, weight, target, LABEL_SMOOTHING, bias=bias)

    def eager(_: Drop, x: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
        return _eager_loss(F.linear(x, weight.to(x.dtype), bias.to(x.dtype)), target)

    name = "linear_cross_entropy"
    return Workload(name, name, inputs, fused, eager, passes=(2, 6), mixes="parameters")


def _linear_in_three_products() -> Workload:
    """Returns the workload that keeps its promise: its result is the masked mean loss."""

    def inputs(make: Maker) -> Inputs:
        # A job's features for a job's tokens, so that the timing is of the products.
        features = 2048 if math.prod(make.shape[:-1]) >= 4096 else FEATURES
        weights = (make.uniform(*make.shape[:-1]) < 0.9).float()
        return {**_output_layer(make, features), "target": _target(make), "weights": weights}

    def fused(_: Dtypes, x: Tensor, weight: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        loss = mk.linear_cross_entropy(x, weight, target, LABEL_SMOOTHING, token_weights=weights)
        return (loss * weights).mean()

    def eager(_: Drop, x: Tensor, weight: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        return (_eager_loss(F.linear(x, weight), target) * weights).mean()

    op = "linear_cross_entropy"
    return Workload(f"{op}_promised", op, inputs, fused, eager, passes=(6, 0), like=op)


WORKLOADS = (
    _cross_entropy("cross_entropy"),
    _cross_entropy("cross_entropy_capped", like="cross_entropy", z_loss=0.01, soft_cap=8.0),
    _linear_cross_entropy(),
    _linear_in_three_products(),
)
