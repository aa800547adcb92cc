"""Our norms inside the forks' own classes, whose names, parameters and flags stay as they are."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import torch_private
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.patching import Edit, Mismatch, Patch

_CORE_MODULES = "megatron.core.fusions.fused_layer_norm", "megatron.core.ops.norm.fused_layer_norm"
# For each module that a fork takes a norm from, the code that computes it.
_CODE = {
    "megatron.model.fused_layer_norm": ("MixedFusedLayerNorm.forward",),
    "megatron.model.layernorm": ("SPLayerNorm",),
    "megatron.model.rmsnorm": ("RMSNorm.forward", "RMSNorm._norm"),
    "megatron.model.fused_rmsnorm": ("RMSNorm.forward",),
    **dict.fromkeys(_CORE_MODULES, ("FusedLayerNorm.forward",)),
}
_OWN_FUNCTION = "FusedLayerNormAffineFunction"
_RMS_CLASSES = ("RMSNorm", "MixedFusedRMSNorm")
CLASSES = (*_RMS_CLASSES, "MixedFusedLayerNorm", "SPLayerNorm", "FusedLayerNorm", "LayerNorm")


def _forward(theirs: Callable[[Any, Tensor], Tensor], norm: Any, x: Tensor) -> Tensor:
    if not (is_fused(norm) and plain.is_stock(norm, "norm", *CLASSES)):
        return theirs(norm, x)
    weight = norm.weight
    # A hook might write to the output, which backward would then take for the norm's.
    saves = _saves_output(norm) and (hasattr(weight, "ds_id") or not torch_private.hooks_of(norm))
    if type(norm).__name__ in _RMS_CLASSES:
        return mk.rms_norm(x, weight.shape, weight, memory_efficient=saves, **_options(norm))
    options = {"memory_efficient": saves, **_options(norm)}
    return mk.layer_norm(x, weight.shape, weight, norm.bias, **options)


def of_sum(norm: Any, *terms: Any) -> tuple[Tensor, Tensor]:
    """Returns a plain norm's result for `mk.bias_dropout_add(*terms)`, and that sum."""
    options = {"weight": norm.weight, **_options(norm)}
    if type(norm).__name__ in _RMS_CLASSES:
        return mk.bias_dropout_add_rms_norm(*terms, **options)
    options.update(norm_bias=norm.bias, memory_efficient=_saves_output(norm))
    return mk.bias_dropout_add_layer_norm(*terms, **options)


def is_fused(norm: Any) -> bool:
    """Returns whether our kernel may compute this norm module.

    It may not if fusion is off, or the norm has no parameters or first averages them over ranks.
    """
    flags = getattr(norm, "__dict__", {})  # a failed getattr on a Module is slow
    return (
        plain.holds("norm")
        and flags.get("use_meg_ds_fused_layer_norm", True)
        and flags.get("elementwise_affine", True)
        and not flags.get("layernorm_tp_auto_sync")
    )


def _saves_output(norm: Any) -> bool:
    return bool(norm.__dict__.get("mem_efficient_ln") or norm.__dict__.get("memory_efficient"))


def _options(norm: Any) -> dict[str, Any]:
    centered = norm.__dict__.get("apply_layernorm_1p") or norm.__dict__.get("zero_centered_gamma")
    # With --fp32-residual-connection the input is fp32, and the next matmul is not.
    return {"eps": norm.eps, "zero_centered": bool(centered), "out_dtype": norm.weight.dtype}


class LayerNorm(torch.nn.LayerNorm):
    """Our subclass of torch's LayerNorm, for forks that use torch's, which we must not patch."""

    def forward(self, input: Tensor) -> Tensor:
        return _forward(torch.nn.LayerNorm.forward, self, input)


def _plan_classes(*classes: Any) -> list[Edit]:
    edits: list[Edit] = []
    for cls in classes:
        if cls is torch.nn.LayerNorm:
            modules = [m for name, m in sys.modules.items() if name.startswith("megatron.")]
            users = [module for module in modules if vars(module).get("LayerNorm") is cls]
            edits += [Edit(module, "LayerNorm", LayerNorm) for module in users]
        else:
            _expect_known_class(cls)
            edits.append(patching.wrap(cls, "forward", _forward))
    return edits


def _expect_known_class(cls: type) -> None:
    module, name = cls.__module__, cls.__name__
    if name == "MixedFusedRMSNorm" and module.startswith(("apex.", "megatron_kernels.")):
        return plain.vouch_for(cls)
    code = _CODE.get(module, ("",))
    if code[0].partition(".")[0] != name:
        raise Mismatch(f"{module}.{name} is not a norm that it knows")
    patching.expect_known(module, *code)
    if getattr(vars(sys.modules[module]).get(_OWN_FUNCTION), "__module__", None) == module:
        patching.expect_known(module, _OWN_FUNCTION)


def _plan(transformer: ModuleType) -> list[Edit]:
    rms = [transformer.RMSNorm] if hasattr(transformer, "RMSNorm") else []
    return _plan_classes(transformer.LayerNorm, *rms)


def _plan_core(module: ModuleType) -> list[Edit]:
    return _plan_classes(module.FusedLayerNorm)


plain.vouch_for(LayerNorm)
PATCHES = (
    Patch("norm", "megatron.model.transformer", _plan),
    *(Patch("norm", module, _plan_core, where="anywhere") for module in _CORE_MODULES),
)
