"""megatron-core's rotary embedding on our kernel, with one pair of tables for all layers."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import megatron_kernels as mk
from megatron_kernels.checks.calls import is_capturing
from megatron_kernels.megatron.patching import Fusion, Job, Plan, Session

MODULE = "megatron.core.models.common.embeddings.rope_utils"
FORMULA = ("_apply_rotary_pos_emb_bshd", "_rotate_half")
_tables = WeakTensorKeyDictionary()  # core gives every layer the same tensor of angles


def tables(angles: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns the scaled cosines and sines. They are kept until the angles change or are freed."""

    def compute() -> tuple[Tensor, ...]:
        return tuple(x if scale == 1 else x * scale for x in (angles.cos(), angles.sin()))

    # A graph must hold the computation, and a tensor made for inference counts no changes.
    is_recorded = torch.compiler.is_compiling() or is_capturing(angles.device)
    if is_recorded or torch.is_inference_mode_enabled() or angles.is_inference():
        return compute()
    state = angles._version, angles.data_ptr(), scale
    if (kept := _tables.get(angles)) is None or kept[0] != state:
        kept = _tables[angles] = state, compute()
    return kept[1]


def _rotate(
    session: Session, theirs: Any, t: Tensor, freqs: Tensor, *args: Any, **options: Any
) -> Tensor:
    scale = options.get("mscale", 1.0)
    interleaves = any(value for option, value in options.items() if option != "mscale")
    if args or interleaves or freqs.requires_grad:
        session.decline("rotary", "interleaved features or learned angles")
    elif session.holds("rotary") and freqs.dim() == t.dim():
        return session.run("rotary", mk.rotary_embedding, t, *tables(freqs, scale))
    return theirs(t, freqs, *args, **options)


def _plan(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, *FORMULA)
    plan.forward(module, "_apply_rotary_pos_emb_bshd", _rotate)


def _engine_rotates(job: Job) -> str | None:
    is_engines = job.option("apply_rope_fusion") and job.option("position_embedding_type") == "rope"
    return "Transformer Engine rotates; --no-rope-fusion takes ours instead" if is_engines else None


PATCHES = (Fusion("rotary", MODULE, _plan, _engine_rotates),)
