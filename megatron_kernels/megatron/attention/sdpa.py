"""Causal attention in a fused kernel, chosen for each kind of call by trying it on the device."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.checks.attention import Problem, Trial
from megatron_kernels.megatron.attention import alibi
from megatron_kernels.megatron.attention.alibi import Slopes


class Verdict(NamedTuple):
    obstacle: str | None = None
    takes_groups: bool = False


def attend(
    verdict: Verdict,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    dropout_p: float = 0.0,
    mask: Tensor | None = None,
    slopes: Slopes | None = None,
) -> Tensor:
    """Returns a view of the kernel's result, and raises where torch has only its plain formula.

    `mask` replaces the causal rule.
    """
    features = v.shape[-1]
    if slopes:
        extras = alibi.causal_features(slopes, len(q), len(k), q.dtype, q.device)
        q, k, v = map(alibi.append, (q, k, v), extras)
    groups: dict[str, Any] = {"enable_gqa": True} if verdict.takes_groups else {}
    if not verdict.takes_groups:
        k, v = _repeated(k, q.shape[2]), _repeated(v, q.shape[2])
    q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
    visible = None if mask is None else mask.logical_not()
    with _without_plain_formula():
        context = F.scaled_dot_product_attention(
            q, k, v, visible, dropout_p, is_causal=mask is None, scale=scale, **groups
        )
    context = context.permute(2, 0, 1, 3)
    return context[..., :features] if slopes else context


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
    """Returns the first way to attend that passes its trial, or why there is none."""
    obstacle = f"torch has no fused attention for {problem}"
    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says why not for each of its kernels
        trial = Trial(problem)
        for verdict in _ways(trial):
            try:
                fault = trial.fault(functools.partial(attend, verdict))
            except torch.cuda.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):  # before 2.5, torch has no enable_gqa
                continue
            if fault is None:
                return verdict
            obstacle = f"torch's fused attention {fault} for {problem}"
    return Verdict(obstacle)


def _ways(trial: Trial) -> Iterator[Verdict]:
    q, k, _ = trial.inputs
    yield from (Verdict(None, groups) for groups in dict.fromkeys([q.shape != k.shape, False]))
