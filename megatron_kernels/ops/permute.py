"""Tokens to their experts' rows, and back. Each direction is the other's backward.

`places` has a list for each token, as permute.h lays it out. No count reaches the host or chooses
a kernel, so a new routing neither waits nor compiles.
"""

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import SymInt, Tensor

from megatron_kernels.kernels import permute as kernels
from megatron_kernels.kernels.permute import HEADER
from megatron_kernels.runtime.arguments import (
    check_like,
    check_range,
    check_rows,
    check_storage,
    check_tensor,
    empty_like,
    in_working_dtype,
    working_dtype,
)
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.operator import define

_MOST_ROWS = 2**31 - 1
_ANY_WIDTH = 8  # for the kernel that lists places, so that it serves any count of experts


def permute_tokens(
    x: Tensor, routing_map: Tensor, rows: int, probs: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Copies each token to the experts that `routing_map` marks: `(permuted, probs, places)`.

    `permuted` has `rows` rows, in order of expert and then of token. Those beyond the marks are
    zero, and marks beyond them are dropped. `probs` is like `routing_map`, and comes back with a
    value for each row. `places` is for `unpermute_tokens`.
    """
    check_tensor("x", x)
    check_rows("x", x)
    check_range("rows", rows, 0, _MOST_ROWS)
    _check_routing("routing_map", routing_map, x)
    if probs is not None:
        _check_routing("probs", probs, x)
        check_like("probs", probs, routing_map.shape)
        if not torch.compiler.is_compiling():  # torch reads them, and no op of ours
            check_storage("probs", probs)
    places, sources = list_places(routing_map, rows)
    if probs is not None:  # an unfilled row's source is one past the end
        probs = F.pad(probs.flatten(), (0, 1)).gather(0, sources)
    return spread_tokens(x, places, rows), probs, places


def unpermute_tokens(permuted: Tensor, places: Tensor, probs: Tensor | None = None) -> Tensor:
    """Adds up each token's rows, in order of expert, each times its value in `probs` if given.

    `places` is from `permute_tokens`. A token with no row gets zeros.
    """
    check_tensor("permuted", permuted)
    if probs is not None:
        probs = in_working_dtype("probs", probs, permuted.dtype)
    return collect_tokens(permuted, probs, places)


def _check_routing(name: str, tensor: Tensor, x: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} is {tensor.layout}, but must be a dense tensor")
    if tensor.dim() != x.dim() or tensor.shape[:-1] != x.shape[:-1] or tensor.device != x.device:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} on {tensor.device}, but must have the tokens "
            f"of x, {list(x.shape[:-1])}, and then the experts, on {x.device}"
        )


class ListPlaces(NamedTuple):
    routing_map: Tensor
    rows: int | SymInt

    def check(self) -> None:
        check_like("routing_map", self.routing_map, self.routing_map.shape, torch.bool)
        check_range("rows", cast(int, self.rows), 0, _MOST_ROWS)
        check_range("the size of routing_map", self.routing_map.numel(), 0, _MOST_ROWS)

    def outputs(self) -> tuple[Tensor, Tensor]:
        """Allocates the lists, and for each row the place of its mark in `routing_map`."""
        *tokens, experts = self.routing_map.shape
        places = self.routing_map.new_empty((*tokens, HEADER + experts), dtype=torch.int32)
        return places, places.new_empty((self.rows,), dtype=torch.int64)

    def fill(self, launch: Launch | None, places: Tensor, sources: Tensor) -> None:
        routed = self.routing_map.reshape(-1, self.routing_map.shape[-1])
        tokens, experts = routed.shape
        ends = empty_like(routed.T, torch.int32).copy_(routed.T).view(-1).cumsum_(0)
        if launch is None:
            return self.fill_with_torch(routed, ends, places.view(tokens, -1), sources)
        sources.fill_(routed.numel())
        launch = launch.another()
        pointers = [launch.values(tensor) for tensor in (routed, ends, places, sources)]
        params = kernels.ListParams._make([*pointers, experts, len(sources)])
        choices = kernels.NoChoices()
        launch.run(kernels.LIST, choices, params, table="places", rows=tokens, cols=_ANY_WIDTH)

    @staticmethod
    def fill_with_torch(routed: Tensor, ends: Tensor, lists: Tensor, sources: Tensor) -> None:
        tokens, experts = routed.shape
        rows = (ends.view(experts, tokens).T - 1).masked_fill(~routed, _MOST_ROWS).sort().values
        lists[:, 0], lists[:, 1] = routed.sum(1), ends[-1]
        lists[:, HEADER:] = rows.masked_fill(rows == _MOST_ROWS, -1)
        marks = torch.searchsorted(ends, torch.arange(len(sources), device=ends.device), right=True)
        transposed = marks % tokens * experts + marks // tokens
        sources.copy_(transposed.masked_fill(marks == len(ends), len(ends)))


class Places(NamedTuple):
    """What the ops on tokens and rows share."""

    lists: Tensor
    rows: Any

    @property
    def tokens(self) -> int:
        return self.lists.shape[:-1].numel()

    def check(self) -> None:
        lists = self.lists
        if lists.dtype != torch.int32 or lists.dim() == 0 or lists.shape[-1] < HEADER:
            raise ValueError(
                f"places is {lists.dtype} of shape {list(lists.shape)}, but must be the last "
                "result of permute_tokens"
            )
        check_range("rows", self.rows, 0, _MOST_ROWS)

    def params(self, launch: Launch) -> kernels.Places:
        return kernels.Places(launch.values(self.lists), self.lists.shape[-1] - HEADER, self.rows)

    def by_entry(self) -> Tensor:
        """Returns each entry's row for each token. No row is written as one past the last."""
        rows = self.lists.reshape(self.tokens, -1)[:, HEADER:].T.long()
        return rows.masked_fill((rows < 0) | (rows >= self.rows), self.rows)

    def spread(self, tokens: Tensor) -> Tensor:
        rows = self.by_entry()
        owners = rows.new_full((self.rows + 1,), self.tokens)
        owners[rows] = torch.arange(self.tokens, device=rows.device)
        return F.pad(tokens.reshape(self.tokens, -1), (0, 0, 0, 1))[owners[:-1]]


class SpreadTokens(NamedTuple):
    x: Tensor
    places: Tensor
    rows: int | SymInt

    def check(self) -> None:
        check_rows("x", self.x)
        Places(self.places, self.rows).check()
        check_like("x", self.x, (*self.places.shape[:-1], self.x.shape[-1]))

    def outputs(self) -> Tensor:
        return self.x.new_empty((self.rows, self.x.shape[-1]))

    def launch(self, launch: Launch, permuted: Tensor) -> None:
        places, cols = Places(self.places, self.rows), self.x.shape[-1]
        params = kernels.SpreadParams(
            places.params(launch), tokens=launch.matrix(self.x, cols), rows=launch.rows(permuted)
        )
        choices = kernels.Choices(self.x.dtype)
        launch.run(kernels.SPREAD, choices, params, table="spread", rows=places.tokens, cols=cols)

    def formula(self) -> Tensor:
        return Places(self.places, self.rows).spread(self.x)

    def save(self, ctx: Any, permuted: Tensor) -> None:
        ctx.save_for_backward(self.places)

    @staticmethod
    def backward(ctx: Any, dpermuted: Tensor) -> tuple[Tensor]:
        return (collect_tokens(dpermuted, None, *ctx.saved_tensors),)


class CollectTokens(NamedTuple):
    permuted: Tensor
    probs: Tensor | None
    places: Tensor

    @property
    def lists(self) -> Places:
        return Places(self.places, self.permuted.shape[0])

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (*self.places.shape[:-1], self.permuted.shape[1])

    def is_empty(self) -> bool:
        return self.permuted.numel() == 0 or self.places.numel() == 0

    def check(self) -> None:
        permuted = self.permuted
        check_rows("permuted", permuted)
        if permuted.dim() != 2:
            raise ValueError(
                f"permuted has shape {list(permuted.shape)}, but must be [rows, features]"
            )
        check_like("probs", self.probs, permuted.shape[:1], working_dtype(permuted.dtype))
        self.lists.check()

    def outputs(self) -> Tensor:
        return self.permuted.new_empty(self.y_shape)

    def launch(self, launch: Launch, y: Tensor) -> None:
        places, cols = self.lists, y.shape[-1]
        params = kernels.CollectParams(
            places=places.params(launch),
            rows=launch.matrix(self.permuted, cols),
            probs=launch.values(self.probs),
            tokens=launch.rows(y),
        )
        choices = kernels.Choices(y.dtype)
        launch.run(kernels.COLLECT, choices, params, table="collect", rows=places.tokens, cols=cols)

    def formula(self) -> Tensor:
        rows = self.permuted.to(working_dtype(self.permuted.dtype))
        rows = F.pad(rows if self.probs is None else rows * self.probs[:, None], (0, 0, 0, 1))
        total = rows.new_zeros(self.lists.tokens, rows.shape[1])
        for entry in self.lists.by_entry():
            total += rows[entry]
        return total

    def save(self, ctx: Any, y: Tensor) -> None:
        ctx.rows = self.permuted.shape[0]
        ctx.save_for_backward(
            None if self.probs is None else self.permuted, self.probs, self.places
        )

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        permuted, probs, places = ctx.saved_tensors
        if probs is None:
            return (spread_tokens(dy, places, ctx.rows),)
        return collect_tokens_backward(dy, permuted, probs, places)


class CollectTokensBackward(NamedTuple):
    dy: Tensor
    permuted: Tensor
    probs: Tensor
    places: Tensor

    def forward(self) -> CollectTokens:
        return CollectTokens(self.permuted, self.probs, self.places)

    def is_empty(self) -> bool:
        return self.forward().is_empty()

    def check(self) -> None:
        self.forward().check()
        check_like("dy", self.dy, self.forward().y_shape, self.permuted.dtype)

    def outputs(self) -> tuple[Tensor, Tensor]:
        return empty_like(self.permuted), empty_like(self.probs)

    def launch(self, launch: Launch, dpermuted: Tensor, dprobs: Tensor) -> None:
        places, cols = self.forward().lists, self.dy.shape[-1]
        params = kernels.CollectBackwardParams(
            places=places.params(launch),
            dtokens=launch.matrix(self.dy, cols),
            rows=launch.matrix(self.permuted, cols),
            probs=launch.values(self.probs),
            drows=launch.rows(dpermuted),
            dprobs=launch.values(dprobs),
        )
        kernel, choices = kernels.COLLECT_BACKWARD, kernels.Choices(self.dy.dtype)
        launch.run(kernel, choices, params, table="collect_backward", rows=places.tokens, cols=cols)

    def formula(self) -> tuple[Tensor, Tensor]:
        places = self.forward().lists
        dy = places.spread(self.dy).to(self.probs.dtype)
        unfilled = places.spread(dy.new_ones(places.tokens, 1)) == 0  # such a row may hold anything
        dpermuted, products = dy * self.probs[:, None], dy * self.permuted
        return dpermuted.masked_fill(unfilled, 0), products.masked_fill(unfilled, 0).sum(-1)


list_places = define(ListPlaces)
spread_tokens = define(SpreadTokens)
collect_tokens = define(CollectTokens)
collect_tokens_backward = define(CollectTokensBackward)
