"""Causal attention through torch's fused kernels, and the check that it has one that is right.

Tensors are [sequence, batch, heads, features], as in Megatron. K and V may have fewer heads than Q.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.megatron.attention import alibi
from megatron_kernels.megatron.attention.alibi import Slopes

_CHECKED_QUERIES = 32  # at each end of the sequence


class Problem(NamedTuple):
    """All that decides which kernel torch picks."""

    device: torch.device
    dtype: torch.dtype
    length: int
    features: int
    group: int = 1  # heads of Q for each of K
    drops: bool = False
    masked: bool = False  # by more than the causal rule
    alibi: bool = False

    def __str__(self) -> str:
        extras = [" and dropout"] * self.drops + [" and a mask"] * self.masked
        features = self.features + alibi.FEATURES * self.alibi
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.device.type} and {dtype}, with {features} features a head{''.join(extras)}"


class Verdict(NamedTuple):
    obstacle: str | None = None
    takes_groups: bool = False


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    dropout_p: float = 0.0,
    mask: Tensor | None = None,
    slopes: Slopes | None = None,
    takes_groups: bool = False,
) -> Tensor:
    """Returns a view of the kernel's result, and raises where torch has only its plain formula.

    `mask` replaces the causal rule.
    """
    features = v.shape[-1]
    if slopes:
        extras = alibi.causal_features(slopes, len(q), len(k), q.dtype, q.device)
        q, k, v = map(alibi.append, (q, k, v), extras)
    groups: dict[str, Any] = {"enable_gqa": True} if takes_groups else {}
    if not takes_groups:
        k, v = _repeated(k, q.shape[2]), _repeated(v, q.shape[2])
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    visible = None if mask is None else mask.logical_not()
    with _without_plain_formula():
        context = F.scaled_dot_product_attention(
            q, k, v, visible, dropout_p, is_causal=mask is None, scale=scale, **groups
        )
    context = context.permute(2, 0, 1, 3)
    return context[..., :features] if slopes else context


def problem_of(
    q: Tensor, k: Tensor, dropout_p: float, mask: Tensor | None = None, slopes: Slopes | None = None
) -> Problem:
    group, extras = q.shape[2] // k.shape[2], (dropout_p > 0, mask is not None, bool(slopes))
    return Problem(q.device, q.dtype, len(q), q.shape[-1], group, *extras)


def for_stored_scores(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Returns them with a K and a V for each head, and batch and heads viewable as one axis."""
    heads = q.shape[2]
    return tuple(_repeated(x, heads).flatten(1, 2).unflatten(1, (-1, heads)) for x in (q, k, v))


def _repeated(x: Tensor, heads: int) -> Tensor:
    if x.shape[2] == heads:
        return x
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


@contextlib.contextmanager
def _without_plain_formula() -> Iterator[None]:
    """The switch is in torch.backends.cuda, but holds for every device."""
    allowed = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_math_sdp(allowed)


@functools.lru_cache(maxsize=256)
def examine(problem: Problem) -> Verdict:
    """Tries torch's kernel on this device, forward and backward, against our softmax's formula."""
    if problem.group > 1 and not _obstacle(problem, takes_groups=True):
        return Verdict(takes_groups=True)
    return Verdict(_obstacle(problem, takes_groups=False))


def _obstacle(problem: Problem, takes_groups: bool) -> str | None:
    device = problem.device
    kind, devices = ("cuda", []) if device.type == "cpu" else (device.type, [device])
    with (
        torch.random.fork_rng(devices, device_type=kind),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # torch says why not for each of its kernels
        try:
            error = _largest_error(problem, takes_groups)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):  # before 2.5, torch has no enable_gqa
            return f"torch has no fused attention for {problem}"
    if error <= max(4 * torch.finfo(problem.dtype).eps, 0.01):
        return None
    return f"torch's fused attention differs from our softmax by {error:.0%} for {problem}"


def _largest_error(problem: Problem, takes_groups: bool) -> float:
    """Two heads of K, at the full length. Only some queries have a gradient, or are compared."""
    device, length, scale = problem.device, problem.length, problem.features**-0.5
    generator = torch.Generator(device).manual_seed(0)

    def random(rows: int, heads: int) -> Tensor:
        shape = (rows, 1, heads, problem.features)
        values = torch.randn(shape, generator=generator, device=device)
        return values.to(problem.dtype).requires_grad_()

    heads = 2 * problem.group
    inputs = q, k, v = random(length, heads), random(length, 2), random(length, 2)
    keys = torch.arange(length, device=device)
    queries = torch.cat([keys[:_CHECKED_QUERIES], keys[_CHECKED_QUERIES:][-_CHECKED_QUERIES:]])
    rates = (0.7, 0.004) * problem.group  # about the steepest and the flattest of ALiBi's
    slopes = tuple(rate / scale for rate in rates) if problem.alibi else None

    def hidden(of: Tensor) -> Tensor:
        future = keys > of[:, None]
        return future | (keys < of[:, None] // 2) if problem.masked else future

    mask = hidden(keys)[None, None] if problem.masked else None
    if problem.drops:
        torch.autograd.grad(attend(*inputs, scale, 0.1, mask, slopes, takes_groups).sum(), inputs)
    actual = attend(*inputs, scale, 0.0, mask, slopes, takes_groups)[queries]

    wide_k, wide_v = (_repeated(x, heads).float() for x in (k, v))
    scores = torch.einsum("qbhd,kbhd->bhqk", q[queries].float(), wide_k) * scale
    if problem.alibi:
        scores = scores + scores.new_tensor(rates)[:, None, None] * (keys - queries[:, None])
    # Not through our op: the prebuild may be running, and ops then compute nothing.
    probabilities = scores.masked_fill(hidden(queries), -torch.inf).softmax(-1)
    expected = torch.einsum("bhqk,kbhd->qbhd", probabilities, wide_v)

    dy = random(len(queries), heads).detach()
    results = ((y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))) for y in (actual, expected))
    errors = [
        torch.dist(ours.float(), truth.float()) / truth.float().norm().clamp(min=1e-3)
        for ours, truth in zip(*results, strict=True)
    ]
    return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())
