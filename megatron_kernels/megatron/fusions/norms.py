"""Our norms inside the forks' own classes, whose names, parameters and flags stay as they are."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions.fusion import Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit, Mismatch

# For each module that a fork takes a norm from, the code that computes it.
_CODE = {
    "megatron.model.fused_layer_norm": ("MixedFusedLayerNorm.forward",),
    "megatron.model.layernorm": ("SPLayerNorm",),
    "megatron.model.rmsnorm": ("RMSNorm.forward", "RMSNorm._norm"),
    "megatron.model.fused_rmsnorm": ("RMSNorm.forward",),
    "megatron.core.fusions.fused_layer_norm": ("FusedLayerNorm.forward",),
}
_OWN_FUNCTION = "FusedLayerNormAffineFunction"
_is_rms: dict[type, bool] = {}  # for each class that was patched


class Precomputed(NamedTuple):
    """A norm's result, made by the kernel that also made its input."""

    norm: torch.nn.Module
    x: Tensor
    state: tuple[object, ...]  # of x, when y was made
    y: Tensor


class _Handover(threading.local):
    ready: Precomputed | None = None


handover = _Handover()


def state_of(x: Tensor) -> tuple[object, ...]:
    """It changes with a write, and when x leaves a recomputed block: y would have no gradient."""
    return 0 if x.is_inference() else x._version, x.grad_fn


def is_rms(norm: Any) -> bool:
    return _is_rms[type(norm)]


def is_fused(norm: Any) -> bool:
    """False for another class, where the fork has switched fusion off, or if it first averages."""
    flags = vars(norm)  # a failed getattr on a Module is slow
    return (
        type(norm) in _is_rms
        and NORM.name not in patching.record.off  # apex's class outlives `verify`'s first run
        and flags.get("use_meg_ds_fused_layer_norm", True)
        and not flags.get("layernorm_tp_auto_sync")
    )


def saves_output(norm: Any) -> bool:
    return _any_set(norm, "mem_efficient_ln", "memory_efficient")


def options(norm: Any) -> dict[str, Any]:
    zero_centered = _any_set(norm, "apply_layernorm_1p", "zero_centered_gamma")
    # With --fp32-residual-connection the input is fp32, and the next matmul is not.
    return {"eps": norm.eps, "zero_centered": zero_centered, "out_dtype": norm.weight.dtype}


def _any_set(norm: Any, *flags: str) -> bool:
    return any(vars(norm).get(flag) for flag in flags)


def _forward(original: Callable[[Any, Tensor], Tensor], norm: Any, x: Tensor) -> Tensor:
    ready, handover.ready = handover.ready, None
    if ready and ready.norm is norm and ready.x is x and ready.state == state_of(x):
        return ready.y
    if not is_fused(norm):
        if type(norm) not in _is_rms:
            patching.warn(f"norm is not fused in {type(norm).__name__}: a subclass may differ")
        return original(norm, x)
    weight, chosen = norm.weight, {"memory_efficient": saves_output(norm), **options(norm)}
    if is_rms(norm):
        return mk.rms_norm(x, weight.shape, weight, **chosen)
    return mk.layer_norm(x, weight.shape, weight, norm.bias, **chosen)


class LayerNorm(torch.nn.LayerNorm):
    """For a fork that uses torch's own class, which is not ours to change."""

    def forward(self, input: Tensor) -> Tensor:
        if self.weight is None:
            return mk.layer_norm(input, self.normalized_shape, eps=self.eps)
        return _forward(torch.nn.LayerNorm.forward, self, input)


def _plan_classes(*classes: Any) -> list[Edit]:
    edits: list[Edit] = []
    kinds: dict[type, bool] = {}
    for cls in classes:
        if cls is torch.nn.LayerNorm:
            modules = [m for name, m in sys.modules.items() if name.startswith("megatron.")]
            users = [module for module in modules if vars(module).get("LayerNorm") is cls]
            edits += [Edit(module, "LayerNorm", LayerNorm) for module in users]
            kinds[LayerNorm] = False
        else:
            _expect_known_class(cls)
            edits.append(patching.wrap(cls, "forward", _forward))
            kinds[cls] = "RMS" in cls.__name__
    _is_rms.update(kinds)
    return edits


def _expect_known_class(cls: type) -> None:
    module, name = cls.__module__, cls.__name__
    if name == "MixedFusedRMSNorm" and module.startswith(("apex.", "megatron_kernels.")):
        return
    code = _CODE.get(module, ("",))
    if code[0].partition(".")[0] != name:
        raise Mismatch(f"{module}.{name} is not a norm that it knows")
    patching.expect_known(module, *code)
    if getattr(vars(sys.modules[module]).get(_OWN_FUNCTION), "__module__", None) == module:
        patching.expect_known(module, _OWN_FUNCTION)


def _plan_fork(transformer: ModuleType) -> list[Edit]:
    rms = [transformer.RMSNorm] if hasattr(transformer, "RMSNorm") else []
    return _plan_classes(transformer.LayerNorm, *rms)


def _plan_core_fused(module: ModuleType) -> list[Edit]:
    return _plan_classes(module.FusedLayerNorm)


def _plan_core_torch(module: ModuleType) -> list[Edit]:
    ours = {torch.nn.LayerNorm: mk.nn.LayerNorm, torch.nn.RMSNorm: mk.nn.RMSNorm}

    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if type(norm) not in ours:
            return norm
        # The same parameters, whatever made them.
        twin = ours[type(norm)](norm.normalized_shape, norm.eps, norm.elementwise_affine)
        twin._parameters = norm._parameters
        return twin

    factory = module.WrappedTorchNorm
    return [Edit(factory, "__new__", staticmethod(partial(create, factory.__new__)))]


def run_is_rms(run: Run) -> bool:
    return run.option("normalization") == "rmsnorm"


def ways_to_save(run: Run, asked: bool | None = None) -> set[bool]:
    """Whether LayerNorm keeps its output. Only deepspeedai's class for CUDA and ROCm can."""
    asked = run.option("mem_efficient_ln") if asked is None else asked
    if run.ahead:
        return {asked, False}
    return {asked and "megatron.model.fused_layer_norm" in sys.modules}


def _warm_up(run: Run) -> Calls:
    hidden, saves = run.args.hidden_size, ways_to_save(run)
    if hasattr(run.args, "mem_efficient_ln") and (run.is_pipeline_model or not run.is_gpt):
        saves |= ways_to_save(run, asked=True)  # their last norm has the class's default
    # The norms of an embedding or of BERT's head are outside the residual stream.
    outside = run.option("embed_layernorm") or not run.is_gpt
    for dtype in {run.residual_dtype, run.dtype if outside else run.residual_dtype}:
        x, weight = run.rows(hidden, dtype), run.empty(hidden)
        if run_is_rms(run):
            yield mk.rms_norm(x, hidden, weight, out_dtype=run.dtype)
        if not run_is_rms(run) or not run.is_gpt:
            for each in saves:
                bias = run.empty(hidden)
                yield mk.layer_norm(
                    x, hidden, weight, bias, out_dtype=run.dtype, memory_efficient=each
                )


_CORE_FUSED = "megatron.core.fusions.fused_layer_norm"
NORM = Fusion(
    "norm",
    {"megatron.model.transformer": _plan_fork, _CORE_FUSED: _plan_core_fused},
    {_CORE_FUSED: _plan_core_fused, "megatron.core.transformer.torch_norm": _plan_core_torch},
    obstacle=lambda run: run.switched_off("layer_norm_fusion"),
    warm_up=_warm_up,
)
