"""`fp32-positions` for rotary embedding, and the warnings about the forks' positions.

In 16 bits the forks round positions: bf16 cannot tell 2044 from 2047. Mending that changes what a
checkpoint computes, so it is opt-in. model/attention.py does the same for ALiBi.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fixes import rope
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.patching import Edit, Patch, record

NAME = "fp32-positions"
_ROTARY_MODULES = ("megatron.model.positional_embeddings", "megatron.model.rotary_pos_embedding")


def _keep_frequencies(embedding: Any) -> None:
    embedding.exact_inv_freq = embedding.inv_freq.clone()  # no buffer, so never cast or loaded


def _exact_tables(theirs: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given, state = self.inv_freq, vars(self)
    source, version, twin = state.get("in_fp32", (None, None, None))
    if source is not given or version != given._version:
        # Frequencies that the user has changed, as for a longer context, are taken as they are.
        exact = self.exact_inv_freq.to(given.device)
        rounded = torch.isclose(given.float(), exact, rtol=2**-7, atol=2**-24)
        twin = patching.variant(self, inv_freq=exact.where(rounded, given.float()), in_fp32=None)
        state["in_fp32"] = given, given._version, twin
    tables = theirs(twin, *args, **kwargs)
    if precision := state.get("precision"):  # BigScience's rounds its tables only for bf16
        return tuple(table.to(precision) for table in tables)
    return tables


def _casts_with_the_model(module: ModuleType | None) -> bool:
    return module is not None and patching.contains(module.RotaryEmbedding, "register_buffer(")


def _plan_rotary(module: ModuleType) -> list[Edit]:
    if not _casts_with_the_model(module):
        return []
    embedding = module.RotaryEmbedding
    patching.expect_known(module, "RotaryEmbedding.forward")
    return [
        patching.after_init(embedding, _keep_frequencies),
        patching.wrap(embedding, "forward", _exact_tables),
    ]


def _rounds_frequencies(job: Job) -> bool:
    # deepspeedai's pipeline model computes its angles once, outside the model.
    outside = hasattr(job.args, "use_rotary_position_embeddings") and job.model.is_pipeline
    # DeepSpeed cast a model's buffers with its parameters, until it got this setting.
    keeps_buffers = hasattr(sys.modules.get("deepspeed.runtime.constants"), "BUFFER_DTYPE")
    if outside or (job.option("deepspeed") and keeps_buffers):
        return False
    return any(_casts_with_the_model(sys.modules.get(name)) for name in _ROTARY_MODULES)


def _rounded_positions(job: Job) -> str | None:
    if job.dtype == torch.float32 or (NAME in record.applied and NAME not in record.refused):
        return None
    if job.positions == "alibi" or (job.positions == "rotary" and _rounds_frequencies(job)):
        what = "ALiBi bias" if job.positions == "alibi" else "rotary positions"
        exact = round(2 / torch.finfo(job.dtype).eps)
        return (
            f"this fork rounds its {what} to 16 bits, and so cannot tell neighbours apart past "
            f"position {exact} or so. It is left so that checkpoints keep their meaning; for a "
            f"new model add `--enable {NAME}`"
        )
    return None


def _wrong_angles(job: Job) -> str | None:
    if job.positions != "rotary":
        return None
    if not rope.confuses_tables_with_angles():
        if job.option("ds_sequence_parallel_size", 1) > 1:
            return (
                "under --ds-sequence-parallel-size, this fork starts the rotary positions from 0 "
                "on every rank, and so trains another model than it does without that option"
            )
    elif not job.model.is_pipeline and not job.ulysses and "rope-angles" not in record.applied:
        return (
            "outside the pipeline model, this fork's rotary embedding takes cosines for angles. It "
            "is left so that checkpoints keep their meaning; for a new model add "
            "`--enable rope-angles`"
        )
    return None


HAZARDS = (_wrong_angles, _rounded_positions)
PATCHES = tuple(Patch(NAME, module, _plan_rotary) for module in _ROTARY_MODULES)
