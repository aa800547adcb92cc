"""Finds the classes that a fork takes its norms from, and gives them our forward."""

import sys
from types import ModuleType

import torch
from torch import Tensor

from megatron_kernels.megatron.fused import norms
from megatron_kernels.megatron.patching import Fusion, Mismatch, Plan

# For each module that a fork takes a norm from, the code that computes it.
_CODE = {
    "megatron.model.fused_layer_norm": ("MixedFusedLayerNorm.forward",),
    "megatron.model.layernorm": ("SPLayerNorm",),
    "megatron.model.rmsnorm": ("RMSNorm.forward", "RMSNorm._norm"),
    "megatron.model.fused_rmsnorm": ("RMSNorm.forward",),
}
_OWN_FUNCTION = "FusedLayerNormAffineFunction"


class LayerNorm(torch.nn.LayerNorm):
    """A class to patch, for forks that use torch's LayerNorm, which we must leave alone."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)


def _plan(plan: Plan, transformer: ModuleType) -> None:
    for cls in filter(None, (transformer.LayerNorm, getattr(transformer, "RMSNorm", None))):
        if cls is torch.nn.LayerNorm:
            for name, module in sys.modules.items():
                if name.startswith("megatron.") and vars(module).get("LayerNorm") is cls:
                    plan.set(module, "LayerNorm", LayerNorm)
            cls = LayerNorm
        _expect_known_class(plan, cls)
        plan.forward(cls, "forward", norms.forward)


def _expect_known_class(plan: Plan, cls: type) -> None:
    module, name = cls.__module__, cls.__name__
    is_apexs_rms_norm = module.startswith("apex.") and name == "MixedFusedRMSNorm"
    if is_apexs_rms_norm or module.startswith("megatron_kernels."):
        return plan.session.originals.vouch_for(cls)
    code = _CODE.get(module, ("",))
    if code[0].partition(".")[0] != name:
        raise Mismatch(f"{module}.{name} is not a norm that it knows")
    plan.expect_known(module, *code)
    if getattr(vars(sys.modules[module]).get(_OWN_FUNCTION), "__module__", None) == module:
        plan.expect_known(module, _OWN_FUNCTION)


PATCHES = (Fusion(norms.NAME, "megatron.model.transformer", _plan),)
