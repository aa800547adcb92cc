"""Our norms inside the forks' own classes, whose names, parameters and flags stay as they are."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Mismatch, Patch

# For each class that a fork may use, phrases of which its `forward` must have one.
_KNOWN = {
    "MixedFusedLayerNorm": ("FusedLayerNormAffineFunction.apply(",),
    "FusedLayerNorm": ("FusedLayerNormAffineFunction.apply(",),
    "SPLayerNorm": ("return super(SPLayerNorm, self).forward(x)",),
    "RMSNorm": ("return output * self.weight", "IpexRmsNorm("),
    "MixedFusedRMSNorm": ("rms_norm",),
}


class _Precomputed(threading.local):
    """A norm's result, made by the kernel that also made its input."""

    entry: tuple[torch.nn.Module, Tensor, Tensor] | None = None


precomputed = _Precomputed()


def is_plain(norm: Any) -> bool:
    """False where the fork has switched fusion off, or averages the parameters first."""
    fused = getattr(norm, "use_meg_ds_fused_layer_norm", True)
    return fused and not getattr(norm, "layernorm_tp_auto_sync", False)


def options(norm: Any) -> dict[str, Any]:
    zero_centered = _any_set(norm, "apply_layernorm_1p", "zero_centered_gamma")
    # With --fp32-residual-connection the input is fp32, and the next matmul is not.
    return {"eps": norm.eps, "zero_centered": zero_centered, "out_dtype": norm.weight.dtype}


def _any_set(norm: Any, *flags: str) -> bool:
    attributes = vars(norm)  # a failed getattr on a Module is slow
    return any(attributes.get(flag) for flag in flags)


def _forward(original: Callable[[Any, Tensor], Tensor], norm: Any, x: Tensor) -> Tensor:
    entry, precomputed.entry = precomputed.entry, None
    if entry is not None and entry[0] is norm and entry[1] is x:
        return entry[2]
    if not is_plain(norm):
        return original(norm, x)
    weight, bias = norm.weight, getattr(norm, "bias", None)
    saves_output = _any_set(norm, "mem_efficient_ln", "memory_efficient")
    if bias is None:
        return mk.rms_norm(x, weight.shape, weight, memory_efficient=saves_output, **options(norm))
    return mk.layer_norm(
        x, weight.shape, weight, bias, memory_efficient=saves_output, **options(norm)
    )


class LayerNorm(torch.nn.LayerNorm):
    """For a fork that uses torch's own class, which is not ours to change."""

    def forward(self, input: Tensor) -> Tensor:
        if self.bias is None:
            return mk.layer_norm(input, self.normalized_shape, self.weight, eps=self.eps)
        return _forward(torch.nn.LayerNorm.forward, self, input)


def _edits_for(norm: Any) -> list[Edit]:
    if norm is torch.nn.LayerNorm:
        modules = [module for name, module in sys.modules.items() if name.startswith("megatron.")]
        users = [module for module in modules if vars(module).get("LayerNorm") is norm]
        return [Edit(module, "LayerNorm", LayerNorm) for module in users]
    if not any(patching.contains(norm.forward, p) for p in _KNOWN.get(norm.__name__, ())):
        raise Mismatch(f"{norm.__module__}.{norm.__name__} is not a norm that it knows")
    return [patching.wrap(norm, "forward", _forward)]


def _plan_fork(transformer: ModuleType) -> list[Edit]:
    norms = [transformer.LayerNorm, *filter(None, [getattr(transformer, "RMSNorm", None)])]
    return [edit for norm in norms for edit in _edits_for(norm)]


def _plan_core_fused(module: ModuleType) -> list[Edit]:
    return _edits_for(module.FusedLayerNorm)


def _plan_core_torch(module: ModuleType) -> list[Edit]:
    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        ours = {torch.nn.LayerNorm: mk.nn.LayerNorm, torch.nn.RMSNorm: mk.nn.RMSNorm}.get(
            type(norm)
        )
        return ours(norm.normalized_shape, norm.eps) if ours else norm

    factory = module.WrappedTorchNorm
    patching.expect(factory, "return norm_cls(normalized_shape=hidden_size, eps=eps)")
    return [Edit(factory, "__new__", staticmethod(partial(create, factory.__new__)))]


PATCHES = (
    Patch("norm", "megatron.model.transformer", _plan_fork),
    Patch("norm", "megatron.core.fusions.fused_layer_norm", _plan_core_fused, forks_only=False),
    Patch("norm", "megatron.core.transformer.torch_norm", _plan_core_torch, forks_only=False),
)
