"""Rotary embedding in one kernel, for Q and K together where the caller has both."""

import sys
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.legacy.layer import TRANSFORMER
from megatron_kernels.megatron.patching import Function, Fusion, Plan, Session, plain

NAME, MODULE, _APPLY = "rotary", "megatron.model.rotary_pos_embedding", "apply_rotary_pos_emb"


def by_angles(session: Session, q: Tensor, k: Tensor, angles: Any) -> tuple[Tensor, Tensor]:
    """Rotates Q and K, which are [sequence, batch, groups, heads, features]."""
    for_q, for_k = angles if isinstance(angles, tuple) else (angles, angles)
    apply = getattr(sys.modules[TRANSFORMER], _APPLY)
    if _is_fused(session, for_q) and plain.is_forks(session, apply, NAME, MODULE, _APPLY):
        cos, sin = _tables_for(q, for_q)  # the fork's cache would give K the same ones
        return session.run(NAME, mk.rotary_embedding_qk, q, k, cos.unsqueeze(1), sin.unsqueeze(1))
    # The fork repeats a group's K first, and its function may treat the heads differently.
    rotated = apply(q.flatten(2, 3), for_q), apply(k.expand_as(q).flatten(2, 3), for_k)
    return rotated[0].view_as(q), rotated[1].view_as(q)


def _is_fused(session: Session, angles: Tensor) -> bool:
    return session.holds(NAME) and (
        not angles.requires_grad or session.decline(NAME, "learned angles")
    )


def _tables_for(x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """Returns cos and sin of the angles, through the fork's own cache and by its rule for reuse.

    It reuses them for any angles of the same length, so a model's results can depend on that.
    """
    cache = vars(sys.modules[MODULE])
    if cache["cos_cached"] is None or len(cache["cos_cached"]) != len(x):
        angles = angles[: len(x)]
        cache.update(cos_cached=angles.cos().to(x.dtype), sin_cached=angles.sin().to(x.dtype))
    return cache["cos_cached"], cache["sin_cached"]


def _rotate(session: Session, theirs: Function, t: Tensor, freqs: Tensor) -> Tensor:
    if not _is_fused(session, freqs):
        return theirs(t, freqs)
    return session.run(NAME, mk.rotary_embedding, t, *_tables_for(t, freqs))


def _plan(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, _APPLY, "_rotate_half")
    plan.forward(module, _APPLY, _rotate)


PATCHES = (Fusion(NAME, MODULE, _plan),)
