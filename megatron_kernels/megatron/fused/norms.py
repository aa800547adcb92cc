"""Our norms inside the forks' own classes, whose names, parameters and flags stay as they are."""

from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import torch_private
from megatron_kernels.megatron.patching import Function, Session, plain

NAME, AFTER_SUM = "norm", "dropout-add-norm"
_RMS_CLASSES = ("RMSNorm", "MixedFusedRMSNorm")
CLASSES = (*_RMS_CLASSES, "MixedFusedLayerNorm", "SPLayerNorm", "FusedLayerNorm", "LayerNorm")


def forward(session: Session, theirs: Function, norm: Any, x: Tensor) -> Tensor:
    if not (is_fused(session, norm) and plain.is_stock(session, norm, NAME, *CLASSES)):
        return theirs(norm, x)
    weight = norm.weight
    # Backward can use the output in place of the input, unless a hook might write to the output.
    saves = _saves_output(norm) and (hasattr(weight, "ds_id") or not torch_private.hooks_of(norm))
    options = {"memory_efficient": saves, **_options(norm)}
    if type(norm).__name__ in _RMS_CLASSES:
        return session.run(NAME, mk.rms_norm, x, weight.shape, weight, **options)
    return session.run(NAME, mk.layer_norm, x, weight.shape, weight, norm.bias, **options)


def of_sum(session: Session, norm: Any, *terms: Any) -> tuple[Tensor, Tensor]:
    """Computes `mk.bias_dropout_add(*terms)` and its norm in one kernel. Returns (norm, sum)."""
    options = {"weight": norm.weight, **_options(norm)}
    if type(norm).__name__ in _RMS_CLASSES:
        return session.run(AFTER_SUM, mk.bias_dropout_add_rms_norm, *terms, **options)
    options.update(norm_bias=norm.bias, memory_efficient=_saves_output(norm))
    return session.run(AFTER_SUM, mk.bias_dropout_add_layer_norm, *terms, **options)


def is_fused(session: Session, norm: Any) -> bool:
    flags = getattr(norm, "__dict__", {})  # a failed getattr on a Module is slow
    if not session.holds(NAME) or not flags.get("elementwise_affine", True):
        return False
    if not flags.get("use_meg_ds_fused_layer_norm", True):
        return session.decline(NAME, "--no-layer-norm-fusion")
    averages_parameters = flags.get("layernorm_tp_auto_sync")
    return not averages_parameters or session.decline(NAME, "--sync-tp-duplicated-parameters")


def _saves_output(norm: Any) -> bool:
    return bool(norm.__dict__.get("mem_efficient_ln") or norm.__dict__.get("memory_efficient"))


def _options(norm: Any) -> dict[str, Any]:
    centered = norm.__dict__.get("apply_layernorm_1p") or norm.__dict__.get("zero_centered_gamma")
    # With --fp32-residual-connection the input is fp32, and the next matmul is not.
    return {"eps": norm.eps, "zero_centered": bool(centered), "out_dtype": norm.weight.dtype}
