"""Our norms in place of torch's in megatron-core, also with the options that need apex there."""

import copy
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.fused import norms
from megatron_kernels.megatron.patching import Function, Fusion, Patch, Plan, Session

_NOT_IN_TORCH = (
    "layernorm_zero_centered_gamma",
    "memory_efficient_layer_norm",
    "persist_layer_norm",
    "sequence_parallel",
)


class LayerNorm(mk.nn.LayerNorm):
    session: Session

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(self, input, mk.layer_norm, F.layer_norm, self.bias)


class RMSNorm(mk.nn.RMSNorm):
    session: Session

    def forward(self, x: Tensor) -> Tensor:
        return _normalize(self, x, mk.rms_norm, F.rms_norm)


def _normalize(
    norm: Any, x: Tensor, ours: Callable[..., Tensor], torchs: Callable[..., Tensor], *bias: Tensor
) -> Tensor:
    """Applies a norm with our kernel, or with torch's if the `norm` patch is off.

    The result has the weight's dtype, which the next product needs after an fp32 residual.
    """
    weight, shape = norm.weight, norm.normalized_shape
    if norms.NAME in norm.session.off:
        terms = (each.to(x.dtype) for each in (weight + 1 if norm.zero_centered else weight, *bias))
        return torchs(x, shape, *terms, norm.eps).to(weight.dtype)
    options = {"zero_centered": norm.zero_centered, "memory_efficient": norm.memory_efficient}
    inputs = x, shape, weight, *bias, norm.eps
    return norm.session.run(norms.NAME, ours, *inputs, out_dtype=weight.dtype, **options)


def build(session: Session, factory: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns our twin of the torch norm that core's factory makes. Any other norm is kept."""
    simplified = copy.copy(config)
    vars(simplified).update(dict.fromkeys(_NOT_IN_TORCH, False))
    theirs = factory(simplified, *args, **kwargs)
    twin = {torch.nn.LayerNorm: LayerNorm, torch.nn.RMSNorm: RMSNorm}.get(type(theirs))
    if twin is None or theirs.weight is None:
        return factory(config, *args, **kwargs)
    norm = twin(
        theirs.normalized_shape,
        theirs.eps,
        zero_centered=config.layernorm_zero_centered_gamma,
        memory_efficient=config.memory_efficient_layer_norm,
        sequence_parallel=config.sequence_parallel,
    )
    vars(norm).update(vars(theirs), session=session)  # its parameters, and core's marks on it
    norm.restore_parameters()
    if norm.zero_centered:
        torch.nn.init.zeros_(norm.weight)
    return norm


def _new(session: Session, theirs: Function, cls: type, *args: Any, **kwargs: Any) -> Any:
    return build(session, partial(theirs, cls), *args, **kwargs)


def _plan_apexs(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, "FusedLayerNorm.forward")
    plan.forward(module.FusedLayerNorm, "forward", norms.forward)


def _plan_last_norm(plan: Plan, block: ModuleType) -> None:
    """Lets a model end in RMSNorm where apex is installed.

    Core would pick its FusedLayerNorm, which has no RMSNorm.
    """
    theirs = block.LayerNormImpl
    if theirs.__name__ != "FusedLayerNorm":
        return
    from megatron.core.models.backends import WrappedTorchNorm

    class LastNorm:
        def __new__(cls, config: Any, *args: Any, **kwargs: Any) -> Any:
            kind = WrappedTorchNorm if config.normalization == "RMSNorm" else theirs
            return kind(config, *args, **kwargs)

    plan.set(block, "LayerNormImpl", LastNorm)


_TORCHS = ("megatron.core.transformer.torch_norm", "megatron.core.ops.norm.torch_norm")
_APEXS = ("megatron.core.fusions.fused_layer_norm", "megatron.core.ops.norm.fused_layer_norm")
PATCHES = (
    *(
        Fusion.forwarding(norms.NAME, module, "WrappedTorchNorm.__new__", _new)
        for module in _TORCHS
    ),
    *(Fusion(norms.NAME, module, _plan_apexs) for module in _APEXS),
    # Megatron-LM's default flags need our norms' options even with `--disable kernels`.
    *(Patch.forwarding("defaults", module, "WrappedTorchNorm.__new__", _new) for module in _TORCHS),
    Patch("defaults", "megatron.core.transformer.transformer_block", _plan_last_norm),
)
