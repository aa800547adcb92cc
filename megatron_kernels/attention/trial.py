"""Judges a fused attention on this device, forward and backward, against its formula."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kernels.attention.documents import Documents
from megatron_kernels.attention.masks import Sight
from megatron_kernels.checks.accuracy import seeded

# Its arguments are Q, K, V, the scale, the dropout rate, a Sight and ALiBi's slopes.
Attend = Callable[..., Tensor]
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides

_QUERIES = 32  # at each end of the sequence; only these are compared
_DROPPED = 2**18  # scores from which the dropout rate is counted
_WINDOW = 11  # keys; in a model's window, one more or less would not show
_RATE_STEP = 2**-8  # flash attention draws one byte for each score


class Problem(NamedTuple):
    """The properties of an attention call that decide which kernel serves it."""

    device: torch.device
    dtype: torch.dtype
    layouts: tuple[Layout, ...]  # of Q, K and V
    rate: float = 0.0  # of dropout
    causal: bool = True
    masked: bool = False  # in a way that the other fields do not describe
    documents: bool = False
    windowed: bool = False
    alibi: bool = False
    deterministic: bool = False

    @classmethod
    def of(
        cls, q: Tensor, k: Tensor, v: Tensor, rate: float, sight: Sight, alibi: bool = False
    ) -> "Problem":
        layouts = (q.shape, q.stride()), (k.shape, k.stride()), (v.shape, v.stride())
        documents = sight.documents is not None
        hides = sight.mask is not None and not documents, documents, sight.window is not None
        repeats = torch.are_deterministic_algorithms_enabled()
        return cls(q.device, q.dtype, layouts, rate, sight.causal, *hides, alibi, repeats)

    def roughly(self) -> "Problem":
        """Returns what it shares with calls of similar lengths, which get the same kernel."""

        def rough(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
            length, batch, *widths = shape
            sizes = length.bit_length(), math.gcd(length, 64), min(batch, 2), *widths
            order = sorted(range(len(strides)), key=strides.__getitem__)
            return sizes, (*order, *(math.gcd(stride, 8) for stride in strides))

        return self._replace(layouts=tuple(rough(*layout) for layout in self.layouts))

    def __str__(self) -> str:
        kinds = {"dropout": self.rate, "a mask": self.masked, "documents": self.documents}
        kinds |= {"a window": self.windowed, "ALiBi": self.alibi}
        extras = [f" and {kind}" for kind in kinds if kinds[kind]]
        dtype, features = str(self.dtype).removeprefix("torch."), self.layouts[0][0][-1]
        return f"{self.device.type} and {dtype}, with {features} features a head{''.join(extras)}"


class Trial:
    """Random arguments for a problem, laid out as the model's are."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._generator = torch.Generator(problem.device).manual_seed(0)
        self.inputs = [self._random(*layout).requires_grad_() for layout in problem.layouts]
        length, batch, heads, features = self.inputs[0].shape
        self.scale, self._keys = features**-0.5, torch.arange(length, device=problem.device)
        # About the steepest and the flattest of ALiBi's.
        self._rates = [(0.7, 0.004)[head % 2] * problem.alibi for head in range(heads)]
        self.slopes = tuple(rate / self.scale for rate in self._rates) if problem.alibi else None
        self.sight = self._sight(length, batch)

    def fault(self, attend: Attend) -> str | None:
        """Returns what is wrong with `attend`, as the end of a sentence about it, or None."""
        with seeded(self.problem.device, 0):
            if self._stores_scores(attend):
                return "stores the scores"
            if fault := self._difference(self.error(attend)):
                return fault
            if self.problem.deterministic and not self._repeats(attend):
                return "does not repeat its results"
            return self._dropout_fault(attend) if self.problem.rate else None

    def error(self, attend: Attend) -> float:
        """Returns the largest relative error of the result and the gradients, without dropout."""
        keys = self._keys
        queries = torch.cat([keys[:_QUERIES], keys[_QUERIES:][-_QUERIES:]])
        actual = attend(*self.inputs, self.scale, 0.0, self.sight, self.slopes)[queries]
        q, k, v = self.inputs
        expected = _weighted(self._probabilities(q[queries], k, queries), v)
        return self._largest_error(actual, expected, self.inputs)

    def _repeats(self, attend: Attend) -> bool:
        results = (attend(*self.inputs, self.scale, 0.0, self.sight, self.slopes) for _ in "ab")
        both = [(y, *torch.autograd.grad(y, self.inputs, y.detach())) for y in results]
        return all(map(torch.equal, *both))

    def _stores_scores(self, attend: Attend) -> bool:
        """Returns whether `attend` saves the whole score matrix for backward.

        On XPU, torch may compute its plain formula though that has been forbidden.
        """
        length, batch, heads, features = self.inputs[0].shape
        sizes = []

        def note(saved: Tensor) -> Tensor:
            if saved.shape[-2:] == (length, length) and saved.requires_grad:
                sizes.append(saved.numel())
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            y = attend(*self.inputs, self.scale, self.problem.rate, self.sight, self.slopes)
        torch.autograd.grad(y.sum(), self.inputs)
        # A shorter sequence has scores that could be taken for Q, and are no larger.
        return length > 2 * features + 16 and batch * heads * length**2 in sizes

    def _dropout_fault(self, attend: Attend) -> str | None:
        """Returns what is wrong with the dropout of `attend`, or None.

        With the identity for V, the result is the dropped probabilities, which show the mask.
        """
        rate, (_, _, heads, features) = self.problem.rate, self.inputs[0].shape
        length = min(features, len(self._keys))
        keys = self._keys[:length]
        batch = math.ceil(_DROPPED / (heads * length**2))
        shapes = [(length, batch, x.shape[2], features) for x in self.inputs]
        q, k, v = inputs = [self._random(shape).mul_(0.5).requires_grad_() for shape in shapes]
        identity = torch.eye(length, features).to(v)[:, None, None].expand_as(v).contiguous()
        sight = self._sight(length, batch)

        def call(values: Tensor) -> Tensor:
            with seeded(self.problem.device, 1):
                return attend(q, k, values, self.scale, rate, sight, self.slopes)

        kept = call(identity)[..., :length].permute(1, 2, 0, 3) != 0
        with torch.no_grad():  # as the first pass of a recomputed layer is
            if not torch.equal(call(identity)[..., :length].permute(1, 2, 0, 3) != 0, kept):
                return "drops other scores when it is recomputed"
            again = [attend(q, k, identity, self.scale, rate, sight, self.slopes) for _ in "ab"]
            if torch.equal(*again):
                return "drops the same scores in every call"
        probabilities = self._probabilities(q, k, keys)
        visible = probabilities > 1e-3  # a smaller one could round to zero
        found = 1 - float(kept[visible].float().mean())
        if abs(found - rate) > _RATE_STEP + 5 * math.sqrt(rate * (1 - rate) / int(visible.sum())):
            return f"drops {found:.1%} of the scores in place of {rate:.1%}"
        expected = _weighted(probabilities * kept / (1 - rate), v)
        return self._difference(self._largest_error(call(v), expected, inputs))

    def _difference(self, error: float) -> str | None:
        is_close = error <= max(4 * torch.finfo(self.problem.dtype).eps, 0.01)
        return None if is_close else f"differs from our softmax by {error:.0%}"

    def _random(self, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Tensor:
        device, dtype = self.problem.device, self.problem.dtype
        # An expanded axis becomes a real one, since each element needs a gradient of its own.
        if strides is None or 0 in strides:
            return torch.randn(shape, generator=self._generator, device=device, dtype=dtype)
        return torch.empty_strided(shape, strides, device=device, dtype=dtype).copy_(
            self._random(shape)
        )

    def _starts(self, length: int, batch: int) -> Tensor:
        """Returns where documents start, [batch, length]: near both ends, and by row."""
        keys, rows = self._keys[:length], torch.arange(batch, device=self.problem.device)[:, None]
        return (keys == 0) | (keys == 5 + rows % 3) | (keys == length - 9 - rows % 2)

    def _sight(self, length: int, batch: int) -> Sight:
        problem, keys = self.problem, self._keys[:length]
        mask = self._masked(keys, keys)[None, None] if problem.masked else None
        documents = (
            Documents.starting_at(self._starts(length, batch)) if problem.documents else None
        )
        return Sight(problem.causal, mask, documents, _WINDOW if problem.windowed else None)

    def _masked(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Returns a mask that no kernel can guess. It hides all keys from one query."""
        at, ahead = queries[:, None], 0 if self.problem.causal else 3
        return (keys > at + ahead) | (keys < at // 2) | (at == 2)

    def _hidden(self, queries: Tensor, keys: Tensor, batch: int) -> Tensor:
        problem, distances = self.problem, queries[:, None] - keys
        hidden = self._masked(queries, keys) if problem.masked else (distances < 0) & problem.causal
        hidden = hidden | (distances > _WINDOW) if problem.windowed else hidden
        if problem.documents:
            numbers = self._starts(len(keys), batch).cumsum(1)[:, None]
            hidden = hidden | (numbers[..., queries, None] != numbers[..., None, :])
        return hidden

    def _probabilities(self, q: Tensor, k: Tensor, queries: Tensor) -> Tensor:
        """Returns [batch, heads, queries, keys] in fp32, for the queries at these positions."""
        keys, grouped = self._keys[: len(k)], q.float().unflatten(2, (k.shape[2], -1))
        scores = torch.einsum("qbgnd,kbgd->bgnqk", grouped, k.float()).flatten(1, 2) * self.scale
        scores = scores + scores.new_tensor(self._rates)[:, None, None] * (keys - queries[:, None])
        hidden = self._hidden(queries, keys, k.shape[1])
        return scores.masked_fill(hidden, -1e30).softmax(-1) * ~hidden

    def _largest_error(self, actual: Tensor, expected: Tensor, inputs: list[Tensor]) -> float:
        dy = self._random(actual.shape)
        both = ((y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))) for y in (actual, expected))
        errors = [
            torch.dist(ours.float(), truth.float()) / truth.float().norm().clamp(min=1e-3)
            for ours, truth in zip(*both, strict=True)
        ]
        return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())


def _weighted(probabilities: Tensor, v: Tensor) -> Tensor:
    grouped = probabilities.unflatten(1, (v.shape[2], -1))
    return torch.einsum("bgnqk,kbgd->qbgnd", grouped, v.float()).flatten(2, 3)
