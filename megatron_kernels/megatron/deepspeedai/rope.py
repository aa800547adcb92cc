"""Repairs of deepspeedai's rotary embedding.

Its RotaryEmbedding returns [cos, sin] while the code that applies it expects angles.
The pipeline model crashes on that. The other model takes the cosines for angles and trains on.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.legacy.positions import confuses_tables_with_angles
from megatron_kernels.megatron.patching import Patch, Plan

_TRANSFORMER = "megatron.model.transformer"
_FROM_ANGLES = "megatron.model.rotary_pos_embedding"


def _angles(tables: Any) -> Tensor:
    cos, sin = tables
    return torch.atan2(sin.float(), cos.float())


def _plan_pipeline(plan: Plan, utils: ModuleType) -> None:
    if not hasattr(utils, "update_rotary_pos_emb") or not confuses_tables_with_angles():
        return
    patching.expect(utils.update_rotary_pos_emb, "(seq_length).to(")
    embedding = utils.RotaryEmbedding

    def create(*args: Any, **kwargs: Any) -> Callable[[int], Tensor]:
        return lambda length: _angles(embedding(*args, **kwargs)(length))

    plan.set(utils, "RotaryEmbedding", create)


def _as_without_curriculum(
    theirs: Callable[..., Any], self: Any, x: Any, *args: Any, **kwargs: Any
) -> Any:
    """Under a curriculum the fork passes its tables as a list, which attention cannot take."""
    if isinstance(tables := kwargs.get("rotary_pos_emb"), list) and x is not None:
        kwargs["rotary_pos_emb"] = tuple(table.to(x.dtype) for table in tables)
    return theirs(self, x, *args, **kwargs)


def _plan_curriculum(plan: Plan, transformer: ModuleType) -> None:
    if not confuses_tables_with_angles():
        return
    plan.wrap(transformer.ParallelTransformer, "forward", _as_without_curriculum)


def _plan_angles(plan: Plan, transformer: ModuleType) -> None:
    if not confuses_tables_with_angles():
        return
    # Tables that an edit has scaled would lose their scale.
    plan.expect_known(_FROM_ANGLES, "RotaryEmbedding.forward")
    get_args = transformer.get_args

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = get_args()
        # DeepSpeed's sequence-parallel attention takes the tables, and uses them rightly.
        takes_tables = options.ds_sequence_parallel_size > 1 or options.force_ds_sequence_parallel
        if isinstance(kwargs.get("rotary_pos_emb"), tuple | list) and not takes_tables:
            kwargs["rotary_pos_emb"] = _angles(kwargs["rotary_pos_emb"])
        return original(*args, **kwargs)

    plan.wrap(transformer.ParallelTransformer, "forward", forward)


PATCHES = (
    Patch("rope-pipeline", "megatron.utils", _plan_pipeline),
    Patch("rope-curriculum", _TRANSFORMER, _plan_curriculum),
    Patch("rope-angles", _TRANSFORMER, _plan_angles),
)
