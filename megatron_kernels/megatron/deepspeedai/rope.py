"""Repairs of deepspeedai's rotary embedding.

Its RotaryEmbedding returns [cos, sin] while the code that applies it expects angles.
The pipeline model crashes on that. The other model takes the cosines for angles and trains on.
argonne-lcf's has angles, but under Ulysses gives every rank those of the sequence's start.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron.deepspeedai import rotary
from megatron_kernels.megatron.legacy.layer import TRANSFORMER, current_job
from megatron_kernels.megatron.legacy.positions import has_tables
from megatron_kernels.megatron.patching import Function, Patch, Plan, Session, expect


def _angles(tables: Any) -> Tensor:
    cos, sin = tables
    return torch.atan2(sin.float(), cos.float())


def _plan_pipeline(plan: Plan, utils: ModuleType) -> None:
    if not hasattr(utils, "update_rotary_pos_emb") or not has_tables():
        return
    expect(utils.update_rotary_pos_emb, "(seq_length).to(")
    embedding = utils.RotaryEmbedding

    def create(*args: Any, **kwargs: Any) -> Callable[[int], Tensor]:
        return lambda length: _angles(embedding(*args, **kwargs)(length))

    plan.set(utils, "RotaryEmbedding", create)


def _as_without_curriculum(theirs: Function, self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a curriculum the fork passes its tables as a list, which attention cannot take."""
    if isinstance(tables := kwargs.get("rotary_pos_emb"), list) and x is not None:
        kwargs["rotary_pos_emb"] = tuple(table.to(x.dtype) for table in tables)
    return theirs(self, x, *args, **kwargs)


def _plan_curriculum(plan: Plan, transformer: ModuleType) -> None:
    if has_tables():
        plan.wrap(transformer.ParallelTransformer, "forward", _as_without_curriculum)


def _plan_angles(plan: Plan, transformer: ModuleType) -> None:
    if has_tables():
        # Tables that an edit has scaled would lose their scale.
        plan.expect_known(rotary.MODULE, "RotaryEmbedding.forward")
        plan.forward(transformer.ParallelTransformer, "forward", _with_angles)


def _with_angles(session: Session, theirs: Function, *args: Any, **kwargs: Any) -> Any:
    job, tables = current_job(), kwargs.get("rotary_pos_emb")
    # DeepSpeed's sequence-parallel attention takes the tables, and uses them rightly.
    is_ulysses = job.args.ds_sequence_parallel_size > 1 or job.args.force_ds_sequence_parallel
    is_wanted = session.conventions.get("rotary") == "angles"
    if is_wanted and isinstance(tables, tuple | list) and not is_ulysses:
        kwargs["rotary_pos_emb"] = _angles(tables)
    return theirs(*args, **kwargs)


def _plan_offsets(plan: Plan, transformer: ModuleType) -> None:
    def forward(
        session: Session, theirs: Function, self: Any, x: Any, *args: Any, **kwargs: Any
    ) -> Any:
        angles: Any = kwargs.get("rotary_pos_emb")
        is_split = angles is not None and current_job().args.ds_sequence_parallel_size > 1
        if is_split and session.conventions.get("offsets") == "sequence":
            rank = transformer.parallel_state.get_sequence_parallel_rank()
            kwargs["rotary_pos_emb"] = angles.narrow(0, rank * len(x), len(x))
        return theirs(self, x, *args, **kwargs)

    if not has_tables():
        plan.forward(transformer.ParallelTransformer, "forward", forward)


PATCHES = (
    Patch("rope-pipeline", "megatron.utils", _plan_pipeline),
    Patch("rope-curriculum", TRANSFORMER, _plan_curriculum),
    Patch("rope-angles", TRANSFORMER, _plan_angles),
    Patch("rope-offsets", TRANSFORMER, _plan_offsets),
)
