"""The workloads of a layer of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.checks.workloads.base import Drop, Dtypes, Inputs, Maker, Workload
from megatron_kernels.ops.activation import ACTIVATIONS

EXPERTS, EXPERTS_A_TOKEN = 16, 4


def _probs(make: Maker, *shape: int) -> Tensor:
    dtype = torch.promote_types(make.dtypes.x, torch.float32)
    return make.uniform(*shape).to(dtype).requires_grad_()


def _weighted(name: str, activation: str, like: str = "") -> Workload:
    def eager(_: Drop, x: Tensor, probs: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return (ACTIVATIONS[activation].value(a) * b * probs[..., None]).to(x.dtype)

    return Workload(
        name,
        "weighted_gated_activation",
        lambda make: {"x": make.x(2, parts=2), "probs": _probs(make, *make.shape[:-1])},
        lambda _, x, probs: mk.weighted_gated_activation(x, probs, activation=activation),
        eager,
        passes=(3, 5),
        like=like,
    )


def _routing_map(make: Maker) -> Tensor:
    return make.uniform(*make.shape[:-1], EXPERTS).argsort() < EXPERTS_A_TOKEN


def _marks(routing_map: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the token and the expert of each row, without waiting for the device."""
    by_expert = routing_map.flatten(0, -2).T
    tokens = by_expert.shape[1]
    marks = by_expert.flatten().argsort(descending=True, stable=True)[: tokens * EXPERTS_A_TOKEN]
    return marks % tokens, marks // tokens


def _permute() -> Workload:
    def inputs(make: Maker) -> Inputs:
        probs = _probs(make, *make.shape[:-1], EXPERTS)
        return {"x": make.x(), "routing_map": _routing_map(make), "probs": probs}

    def fused(_: Dtypes, x: Tensor, routing_map: Tensor, probs: Tensor) -> Any:
        rows = routing_map.numel() // EXPERTS * EXPERTS_A_TOKEN
        return mk.permute_tokens(x, routing_map, rows, probs)[:2]

    def eager(_: Drop, x: Tensor, routing_map: Tensor, probs: Tensor) -> Any:
        tokens, experts = _marks(routing_map)
        return x.flatten(0, -2).index_select(0, tokens), probs.flatten(0, -2)[tokens, experts]

    return Workload("permute", "permute", inputs, fused, eager, (1 + EXPERTS_A_TOKEN,) * 2)


def owners_of(places: Tensor) -> Tensor:
    """Returns the token of each row."""
    rows = places[..., -EXPERTS_A_TOKEN:].flatten().long()
    tokens = torch.arange(len(rows), device=rows.device) // EXPERTS_A_TOKEN
    return torch.empty_like(rows).scatter_(0, rows, tokens)


def _unpermute() -> Workload:
    """Returns the workload of the weighted sum, whose case shape is that of the tokens."""

    def inputs(make: Maker) -> Inputs:
        routing_map = _routing_map(make)
        owners, _ = _marks(routing_map)
        # What permute_tokens would return, made here so that the workload launches only its own op.
        rows = owners.argsort(stable=True).view(*make.shape[:-1], EXPERTS_A_TOKEN)
        places = F.pad(F.pad(rows, (1, 0), value=len(owners)), (1, 0), value=EXPERTS_A_TOKEN).int()
        x = make.normal((len(owners), make.shape[-1]), make.dtypes.x).requires_grad_()
        return {"x": x, "probs": _probs(make, len(x)), "places": places}

    def fused(_: Dtypes, x: Tensor, probs: Tensor, places: Tensor) -> Tensor:
        return mk.unpermute_tokens(x, places, probs)

    def eager(_: Drop, x: Tensor, probs: Tensor, places: Tensor) -> Tensor:
        weighted, shape = x * probs[:, None], (*places.shape[:-1], x.shape[1])
        zeros = weighted.new_zeros(shape).flatten(0, -2)
        return zeros.index_add(0, owners_of(places), weighted).to(x.dtype).view(shape)

    passes = (1 + EXPERTS_A_TOKEN, 1 + 2 * EXPERTS_A_TOKEN)
    return Workload("unpermute", "permute", inputs, fused, eager, passes)


WORKLOADS = (
    _weighted("weighted_swiglu", "silu"),
    _weighted("weighted_gated_gelu", "gelu", like="weighted_swiglu"),
    _permute(),
    _unpermute(),
)
