"""Rotary embedding in one kernel, and repairs of deepspeedai's.

There, RotaryEmbedding returns [cos, sin] while the code that applies it expects angles. The
pipeline model crashes on that. The other model takes the cosines for angles and trains on.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch

_DEEPSPEEDAI = "megatron.model.rotary_pos_embedding"


def _plan_from_angles(module: ModuleType) -> list[Edit]:
    patching.expect_parameters(module.apply_rotary_pos_emb, "t, freqs")
    patching.expect(module.apply_rotary_pos_emb, "t.shape[0] != cos_cached.shape[0]")
    patching.expect(module._rotate_half, "(j d)", "(-x2, x1)")
    tables = vars(module)

    def apply_rotary_pos_emb(t: Tensor, freqs: Tensor) -> Tensor:
        # The fork's cache and its rule, since the model it trains depends on both.
        if tables["cos_cached"] is None or len(tables["cos_cached"]) != len(t):
            angles = freqs[: len(t)]
            tables.update(cos_cached=angles.cos().to(t.dtype), sin_cached=angles.sin().to(t.dtype))
        return mk.rotary_embedding(t, tables["cos_cached"], tables["sin_cached"])

    return [Edit(module, "apply_rotary_pos_emb", apply_rotary_pos_emb)]


def _rotate_both(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: int = 0
) -> tuple[Tensor, Tensor]:
    cos, sin = (table[offset : offset + len(q)] for table in (cos, sin))
    return mk.rotary_embedding(q, cos, sin), mk.rotary_embedding(k, cos, sin)


def _plan_from_tables(module: ModuleType) -> list[Edit]:
    patching.expect_parameters(module.apply_rotary_pos_emb_torch, "q, k, cos, sin, offset")
    patching.expect(module.rotate_half, "x.shape[-1] // 2", "(-x2, x1)")
    names = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_torch")
    return [patching.replace(module, name, _rotate_both) for name in names]


def confuses_tables_with_angles() -> bool:
    module = sys.modules.get(_DEEPSPEEDAI)
    return module is not None and patching.contains(
        module, "[base.cos(), base.sin()]", "freqs_.cos()"
    )


def _angles(tables: Any) -> Tensor:
    cos, sin = tables
    return torch.atan2(sin.float(), cos.float())


def _plan_pipeline(utils: ModuleType) -> list[Edit]:
    if not hasattr(utils, "update_rotary_pos_emb") or not confuses_tables_with_angles():
        return []
    patching.expect(utils.update_rotary_pos_emb, "(seq_length).to(")
    embedding = utils.RotaryEmbedding

    def create(*args: Any, **kwargs: Any) -> Callable[[int], Tensor]:
        return lambda length: _angles(embedding(*args, **kwargs)(length))

    return [Edit(utils, "RotaryEmbedding", create)]


def _plan_angles(transformer: ModuleType) -> list[Edit]:
    if not confuses_tables_with_angles():
        return []
    get_args = transformer.get_args

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = get_args()
        # DeepSpeed's sequence-parallel attention takes the tables, and uses them rightly.
        takes_tables = options.ds_sequence_parallel_size > 1 or options.force_ds_sequence_parallel
        if isinstance(kwargs.get("rotary_pos_emb"), tuple | list) and not takes_tables:
            kwargs["rotary_pos_emb"] = _angles(kwargs["rotary_pos_emb"])
        return original(*args, **kwargs)

    return [patching.wrap(transformer.ParallelTransformer, "forward", forward)]


PATCHES = (
    Patch("rotary", _DEEPSPEEDAI, _plan_from_angles),
    Patch("rotary", "megatron.model.positional_embeddings", _plan_from_tables),
    Patch("rope-pipeline", "megatron.utils", _plan_pipeline),
    Patch("rope-angles", "megatron.model.transformer", _plan_angles),
)
