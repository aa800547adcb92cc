"""ALiBi as eight more features of Q and K, so that any attention computes it in fp32.

Their product is slope * (key - anchor), where the anchor is the last key that the query sees.
That differs from the fork's slope * key by a constant in each row, which softmax ignores, and it is
small at the keys that matter. Each number is split in three terms, which 16 bits hold exactly.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

FEATURES = 8  # six, and two zeros: fused attention wants a multiple of eight
_LEVER = 64.0  # one side is divided by it and the other multiplied, so that fp16 does not overflow

Slopes = tuple[float, ...]  # for each head, in units of the product of Q and K

_studied = WeakIdKeyDictionary()  # for each bias, its version and its slopes


class Bias(NamedTuple):
    """What an attention layer adds to its scores."""

    values: Tensor  # [batch * heads, 1, keys]
    factor: float
    slopes: Slopes | None  # if it is plain ALiBi, and is to be computed exactly
    obstacle: str  # why it has no slopes, if it has none


def features(slopes: Slopes, anchors: Tensor, keys: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Returns the extra features of Q and of K, each [sequence, batch or 1, heads, 8].

    `anchors` is [queries, batch or 1].
    """
    rates = torch.tensor(slopes, device=anchors.device) / _LEVER
    of_queries = _terms(-anchors[..., None] * rates, dtype)
    of_keys = _terms(torch.arange(keys, device=anchors.device)[:, None, None] * rates, dtype)
    for_q = F.pad(of_queries, (3, 0), value=_LEVER)
    for_k = F.pad(of_keys, (0, 3), value=_LEVER)
    return F.pad(for_q, (0, FEATURES - 6)), F.pad(for_k, (0, FEATURES - 6))


@functools.lru_cache(maxsize=4)
def causal_features(
    slopes: Slopes, queries: int, keys: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """Returns the extra features of Q, K and V under the causal mask. Those of V are zeros."""
    anchors = torch.arange(keys - queries, keys, device=device)[:, None]
    for_q, for_k = features(slopes, anchors, keys, dtype)
    return for_q, for_k, torch.zeros_like(for_k)


def _terms(values: Tensor, dtype: torch.dtype) -> Tensor:
    terms = []
    for _ in range(3):
        terms.append(values.to(dtype))
        values = values - terms[-1]
    return torch.stack(terms, -1)


def append(x: Tensor, extra: Tensor) -> Tensor:
    return torch.cat([x, extra.expand(*x.shape[:-1], FEATURES)], -1)


def widen(q: Tensor, k: Tensor, slopes: Slopes, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns Q and K with the bias in their product. No mask means the causal one."""
    if mask is None:
        extras = causal_features(slopes, len(q), len(k), q.dtype, q.device)
    else:
        last_visible = len(k) - 1 - mask[:, 0].flip(-1).to(torch.uint8).argmin(-1)
        extras = features(slopes, last_visible.T, len(k), q.dtype)
    return append(q, extras[0]), append(k, extras[1])


def slopes_of(bias: Tensor, build: Callable[[int], Tensor], unit: float) -> Slopes | None:
    """Returns the slopes of a bias that is linear in the key, as `build(length)` makes it.

    `build` gives the unrounded values for one sequence. Any other bias has no slopes.
    """
    version = (0 if bias.is_inference() else bias._version), bias.requires_grad, unit
    if _studied.get(bias, [None])[0] != version:
        rates = build(2)[..., 1:]
        linear = (rates * torch.arange(bias.shape[-1], device=rates.device)).to(bias)
        linear = linear.repeat(len(bias) // len(linear), 1, 1)
        slopes = tuple(unit * rate for rate in rates.flatten().tolist())
        is_plain = not bias.requires_grad and torch.equal(linear, bias)
        _studied[bias] = version, slopes if is_plain else None
    return _studied[bias][1]
