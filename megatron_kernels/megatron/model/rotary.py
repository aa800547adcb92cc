"""Rotary embedding in one kernel, for Q and K together where the caller has both."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.patching import Edit, Patch

_TRANSFORMER = "megatron.model.transformer"
_FROM_ANGLES = "megatron.model.rotary_pos_embedding"  # deepspeedai's
_FROM_TABLES = "megatron.model.positional_embeddings"  # BigScience's
_APPLY = "apply_rotary_pos_emb"


def by_angles(q: Tensor, k: Tensor, angles: Any) -> tuple[Tensor, Tensor]:
    """Rotates as deepspeedai does. Q and K are [sequence, batch, groups, heads, features]."""
    for_q, for_k = angles if isinstance(angles, tuple) else (angles, angles)
    apply = getattr(sys.modules[_TRANSFORMER], _APPLY)
    if _is_fused(for_q) and plain.is_forks(apply, "rotary", _FROM_ANGLES, _APPLY):
        cos, sin = _tables_for(q, for_q)  # the fork's cache would give K the same ones
        return mk.rotary_embedding_qk(q, k, cos.unsqueeze(1), sin.unsqueeze(1))
    # The fork repeats a group's K first, and its function may treat the heads differently.
    rotated = apply(q.flatten(2, 3), for_q), apply(k.expand_as(q).flatten(2, 3), for_k)
    return rotated[0].view_as(q), rotated[1].view_as(q)


def by_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, bf16: bool) -> tuple[Tensor, Tensor]:
    """Rotates as BigScience does. With cached keys, the queries have the last positions."""
    apply = getattr(sys.modules[_TRANSFORMER], f"{_APPLY}_torch" if bf16 else _APPLY)
    queries, keys = q.flatten(1, 2), k.flatten(1, 2)
    if len(q) == len(k):
        queries, keys = apply(queries, keys, cos, sin, offset=0)
    else:
        queries = apply(queries, queries, cos, sin, offset=len(k) - len(q))[0]
        keys = apply(keys, keys, cos, sin, offset=0)[0]
    return queries.view_as(q), keys.view_as(k)


def _is_fused(*tables: Tensor) -> bool:
    if any(table.requires_grad for table in tables):
        patching.warn("rotary is not fused for learned angles")
        return False
    return plain.holds("rotary")


def _tables_for(x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns cos and sin of the angles, through the fork's own cache and by its rule for reuse.

    The model's results depend on both.
    """
    cache = vars(sys.modules[_FROM_ANGLES])
    if cache["cos_cached"] is None or len(cache["cos_cached"]) != len(x):
        angles = angles[: len(x)]
        cache.update(cos_cached=angles.cos().to(x.dtype), sin_cached=angles.sin().to(x.dtype))
    return cache["cos_cached"], cache["sin_cached"]


def _rotate_one(theirs: Callable[..., Tensor], t: Tensor, freqs: Tensor) -> Tensor:
    return mk.rotary_embedding(t, *_tables_for(t, freqs)) if _is_fused(freqs) else theirs(t, freqs)


def _rotate_both(
    theirs: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: int = 0
) -> tuple[Tensor, Tensor]:
    if not _is_fused(cos, sin):
        return theirs(q, k, cos, sin, offset)
    cos, sin = (table[offset : offset + len(q)] for table in (cos, sin))
    return mk.rotary_embedding_qk(q, k, cos, sin)


def _plan_from_angles(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, _APPLY, "_rotate_half")
    return [patching.wrap(module, _APPLY, _rotate_one)]


def _plan_from_tables(module: ModuleType) -> list[Edit]:
    names = _APPLY, f"{_APPLY}_torch"
    patching.expect_known(module, *names, "rotate_half")
    return [patching.wrap(module, name, _rotate_both) for name in names]


PATCHES = (
    Patch("rotary", _FROM_ANGLES, _plan_from_angles),
    Patch("rotary", _FROM_TABLES, _plan_from_tables),
)
