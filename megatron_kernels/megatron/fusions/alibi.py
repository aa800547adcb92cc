"""ALiBi as eight more features of Q and K, so that any attention computes it in fp32.

Their product is slope * (key - anchor), where the anchor is the last key that the query sees.
That differs from the fork's slope * key by a constant in each row, which softmax ignores, and it is
small at the keys that matter. Each number is split in three terms, which 16 bits hold exactly.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FEATURES = 8  # six, and two zeros: fused attention wants a multiple of eight
_LEVER = 64.0  # one side is divided by it and the other multiplied, so that fp16 does not overflow

Slopes = tuple[float, ...]  # for each head, in units of the product of Q and K


def features(slopes: Slopes, anchors: Tensor, keys: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """For Q and K, as [sequence, batch or 1, heads, 8]. `anchors` is [queries, batch or 1]."""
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
    """For Q, K and V."""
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


def note_slopes(layer: Any) -> None:
    """Tells the attention of a BigScience layer its slopes, if its bias is plain ALiBi."""
    bias, attention = layer.alibi, layer.self_attention
    if bias is None:
        return
    from megatron import get_args

    slopes = layer._build_alibi_tensor(2, get_args().num_attention_heads, 1)[..., 1:]
    plain = slopes * torch.arange(bias.shape[-1], device=slopes.device)
    plain = plain.to(bias).repeat(len(bias) // len(plain), 1, 1)
    if not bias.requires_grad and torch.equal(plain, bias):
        layer_scale = attention.layer_number if attention.apply_query_key_layer_scaling else 1
        # Rounded, so that the layers find each other's features in the cache.
        unit = round(attention.norm_factor / layer_scale, 9)
        attention.plain_alibi = bias, tuple(unit * slope for slope in slopes.flatten().tolist())


def slopes_of(attention: Any, bias: Tensor) -> Slopes | None:
    """None unless `bias` is the one that `note_slopes` checked."""
    checked, slopes = vars(attention).get("plain_alibi", (None, None))
    return slopes if checked is bias else None
