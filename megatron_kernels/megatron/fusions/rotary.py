"""Rotary embedding in one kernel, for Q and K together where the caller has both."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fixes import rope
from megatron_kernels.megatron.fusions.fusion import ROWS, Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit

_FROM_ANGLES = "megatron.model.rotary_pos_embedding"  # deepspeedai's
_FROM_TABLES = "megatron.model.positional_embeddings"  # BigScience's


def tables_for(x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    """Through the fork's cache and by its rule, since the model that it trains depends on both."""
    cache = vars(sys.modules[_FROM_ANGLES])
    if cache["cos_cached"] is None or len(cache["cos_cached"]) != len(x):
        angles = angles[: len(x)]
        cache.update(cos_cached=angles.cos().to(x.dtype), sin_cached=angles.sin().to(x.dtype))
    return cache["cos_cached"], cache["sin_cached"]


def apply_rotary_pos_emb(t: Tensor, freqs: Tensor) -> Tensor:
    return mk.rotary_embedding(t, *tables_for(t, freqs))


def _plan_from_angles(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, "apply_rotary_pos_emb", "_rotate_half")
    return [Edit(module, "apply_rotary_pos_emb", apply_rotary_pos_emb)]


def _rotate_both(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: int = 0
) -> tuple[Tensor, Tensor]:
    cos, sin = (table[offset : offset + len(q)] for table in (cos, sin))
    return mk.rotary_embedding_qk(q, k, cos, sin)


def _plan_from_tables(module: ModuleType) -> list[Edit]:
    names = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_torch")
    patching.expect_known(module, *names, "rotate_half")
    return [Edit(module, name, _rotate_both) for name in names]


def _plan_core(module: ModuleType) -> list[Edit]:
    name = "_apply_rotary_pos_emb_bshd"
    patching.expect_known(module, name, "_rotate_half")

    def rotate(
        original: Callable[..., Tensor], t: Tensor, freqs: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        scale = options.get("mscale", 1.0)
        interleaves = any(value for option, value in options.items() if option != "mscale")
        if args or interleaves or freqs.requires_grad:
            patching.warn("rotary is not fused for interleaved features or learned angles")
            return original(t, freqs, *args, **options)
        cos, sin = freqs.cos(), freqs.sin()
        if scale != 1:
            cos, sin = cos * scale, sin * scale
        return mk.rotary_embedding(t, cos, sin)

    return [patching.wrap(module, name, rotate)]


def _obstacle(run: Run) -> str | None:
    # A fork that makes tables hands them to DeepSpeed's attention, which rotates for itself.
    return run.fpdt or (run.ulysses if rope.confuses_tables_with_angles() else None)


def _warm_up(run: Run) -> Calls:
    from megatron_kernels.megatron.fusions import qkv  # which builds on this module

    features = run.args.kv_channels
    rotated = int(features * run.option("rotary_percent", 1))
    from_tables = not hasattr(run.args, "use_rotary_position_embeddings")
    # BigScience's fp16 tables have the dtype that DeepSpeed leaves their frequencies in.
    wide = from_tables and run.dtype == torch.float16
    for dtype in {run.dtype, torch.float32 if wide else run.dtype}:
        table = run.empty(ROWS, 1, rotated + rotated % 2, dtype=dtype).detach()
        together = from_tables or run.uses(qkv.QKV)
        if together:
            yield mk.rotary_embedding_qk(run.rows(features), run.rows(features), table, table)
        if not together or run.ahead:
            yield mk.rotary_embedding(run.rows(features), table, table)


ROTARY = Fusion(
    "rotary",
    {_FROM_ANGLES: _plan_from_angles, _FROM_TABLES: _plan_from_tables},
    {"megatron.core.models.common.embeddings.rope_utils": _plan_core},
    wanted=lambda run: run.positions == "rotary",
    obstacle=_obstacle,
    warm_up=_warm_up,
)
