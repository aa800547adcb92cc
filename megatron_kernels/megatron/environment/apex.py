"""The names that the forks import from apex, in plain torch, where it is missing or not built.

A missing apex is supplied to the forks only. megatron-core would take any `apex` as a reason to
drop its own torch paths for ones that support less.
"""

import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from megatron_kernels import nn, torch_private
from megatron_kernels.megatron.environment.optimizers import FusedAdam, FusedSGD
from megatron_kernels.megatron.patching import Patch, Plan, Session, StandIn, forks, importing
from megatron_kernels.ops import products

_CHUNK = 65536  # apex passes this to each op; ours have no use for it
_GRADIENT_SUMS = "fused_weight_gradient_mlp_cuda"
_BUILD_RECORD = "git_version_info_installed.py"
Tensors = Sequence[torch.Tensor]


def multi_tensor_applier(op: Callable[..., Any], flag: torch.Tensor, *args: Any) -> Any:
    return op(_CHUNK, flag, *args)


vars(multi_tensor_applier)["available"] = True  # which the rest of a real apex reads on import


@torch.no_grad()
def multi_tensor_l2norm(
    chunk: int, flag: torch.Tensor, lists: Sequence[Tensors], per_tensor: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    each = _norms(lists[0], 2, flag)
    total = torch.linalg.vector_norm(each).reshape(1)
    _raise_flag(flag, total)
    return total, each if per_tensor else each.new_empty(0)


@torch.no_grad()
def multi_tensor_scale(
    chunk: int, flag: torch.Tensor, lists: Sequence[Tensors], scale: float
) -> None:
    sources, destinations = (list(each) for each in lists)
    _raise_flag(flag, _norms(sources, float("inf"), flag))
    scale_each(sources, destinations, scale)


@torch.no_grad()
def scale_each(sources: Tensors, destinations: Tensors, scale: float) -> None:
    if not sources:
        return
    if scale != 1 and sources[0].dtype.itemsize > destinations[0].dtype.itemsize:
        # Narrowing first could overflow on a value that the scale brings into range.
        sources, scale = list(torch_private.foreach_mul(sources, scale)), 1
    if any(a is not b for a, b in zip(sources, destinations, strict=True)):
        torch_private.foreach_copy_(destinations, sources)
    if scale != 1:
        torch_private.foreach_mul_(destinations, scale)


def _norms(tensors: Tensors, order: float, flag: torch.Tensor) -> torch.Tensor:
    if not tensors:
        return torch.zeros(0, device=flag.device)
    filled = [t if t.numel() else t.new_zeros(1) for t in tensors]
    return torch.stack(torch_private.foreach_norm(filled, order, dtype=torch.float32))


def _raise_flag(flag: torch.Tensor, values: torch.Tensor) -> None:
    flag.masked_fill_(~values.isfinite().all(), 1)


@torch.no_grad()
def accumulate_weight_gradient(x: torch.Tensor, dy: torch.Tensor, main_grad: torch.Tensor) -> None:
    """Adds a weight's gradient to its sum, with the product in the inputs' dtype.

    Where torch cannot add that into fp32, it is rounded first, as in core's own unfused code.
    """
    x, dy = (t.reshape(-1, t.shape[-1]) for t in (x, dy))
    if main_grad.dtype == x.dtype:
        main_grad.addmm_(dy.T, x)
    elif main_grad.dtype == torch.float32 and products.multiplies_into_fp32(x.device, x.dtype):
        torch.addmm(main_grad, dy.T, x, out_dtype=torch.float32, out=main_grad)
    else:
        main_grad += dy.T @ x  # an fp32 product would leave the GPU's matrix units idle


class FusedLayerNormAffineFunction:
    """apex's LayerNorm function in plain torch. It runs only where the `norm` patch does not."""

    @staticmethod
    def forward(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, shape: torch.Size, eps: float
    ) -> torch.Tensor:
        return F.layer_norm(x, shape, weight.to(x.dtype), bias.to(x.dtype), eps).to(weight.dtype)

    @classmethod
    def apply(cls, *args: Any) -> torch.Tensor:
        return cls.forward(*args[:5])  # the sixth is `memory_efficient`


class MixedFusedRMSNorm(nn.RMSNorm):
    """apex's RMSNorm in plain torch, except that it honours `sequence_parallel`.

    apex drops that option, and the weight's gradient is then not summed over ranks.
    """

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__(
            normalized_shape,
            eps,
            memory_efficient=memory_efficient,
            sequence_parallel=sequence_parallel,
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        return y.to(self.weight.dtype)


_NORMS = {
    "FusedLayerNormAffineFunction": FusedLayerNormAffineFunction,
    "MixedFusedRMSNorm": MixedFusedRMSNorm,
}
_SUBMODULES: dict[str, Mapping[str, object]] = {
    "apex.optimizers": {"FusedAdam": FusedAdam, "FusedSGD": FusedSGD},
    "apex.multi_tensor_apply": {"multi_tensor_applier": multi_tensor_applier},
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": _NORMS,
}
_AMP_C = {"multi_tensor_l2norm": multi_tensor_l2norm, "multi_tensor_scale": multi_tensor_scale}


def _tell_deepspeed() -> None:
    """Registers our apex stand-in with DeepSpeed, which looks for apex only once, on import.

    What it found decides whether ZeRO accepts the optimizer, and the layout of an fp16 checkpoint.
    """
    zero = sys.modules.get("deepspeed.runtime.zero.utils")
    if getattr(zero, "is_zero_supported_optimizer", None):
        zero.ZERO_SUPPORTED_OPTIMIZERS.append(FusedAdam)  # type: ignore[union-attr]
    engine = sys.modules.get("deepspeed.runtime.engine")
    if getattr(engine, "APEX_INSTALLED", None) is False:
        vars(engine).update(apex=sys.modules["apex"], APEX_INSTALLED=True)


def _package(_: Session) -> Mapping[str, object]:
    for name in _SUBMODULES:
        importlib.import_module(name)
    _tell_deepspeed()
    return {}


def _apex_needs_help() -> bool:
    """Returns whether apex is our stand-in, or lacks its extensions, as after `pip install`."""
    return importing.is_supplied("apex") or _is_missing("amp_C")


def _is_missing(extension: str) -> bool:
    """Returns whether this Megatron needs an extension of apex that is not built.

    The forks always need it. Megatron-LM does without apex, but not with one that lacks it.
    """
    is_wanted = forks.fork_on_path() or (forks.is_megatron_lm() and importing.exists("apex"))
    return is_wanted and not _is_built(extension)


def _is_built(extension: str) -> bool:
    """Returns whether an extension of apex is there in compiled form.

    ROCm's apex has a Python file of its name, which compiles what is not built on first use.
    """
    found = PathFinder.find_spec(extension)
    if found is None or not str(found.origin).endswith(".py"):
        return found is not None
    # apex.git_version_info gives this file's list, but importing that would probe every op.
    package = PathFinder.find_spec("apex")
    record = Path(package.origin).with_name(_BUILD_RECORD) if package and package.origin else None
    if record is None or not record.is_file():
        return True  # it is not that apex's file
    built = re.search(rf"^installed_ops.*'{extension}': True", record.read_text(), re.MULTILINE)
    return built is not None


def _lacks_sums() -> bool:
    return (forks.fork_on_path() or forks.is_megatron_lm()) and not _is_built(_GRADIENT_SUMS)


def _gradient_sums(session: Session) -> Mapping[str, object]:
    def accumulate(*args: torch.Tensor) -> None:
        if "accumulation" not in session.off:
            session.use("accumulation")
        accumulate_weight_gradient(*args)

    return dict.fromkeys(("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"), accumulate)


def _plan_unbuilt(plan: Plan, module: ModuleType) -> None:
    """Replaces the names in a module of an apex without extensions, where they raise when used."""
    if not importing.is_supplied(module.__name__) and _apex_needs_help():
        for name, value in _SUBMODULES[module.__name__].items():
            plan.set(module, name, value)


def _submodule(name: str, _: Session) -> Mapping[str, object]:
    return _SUBMODULES[name]


def _amp_c(_: Session) -> Mapping[str, object]:
    if not importing.is_supplied("apex") and "apex" in sys.modules:
        _tell_deepspeed()
    return _AMP_C


def forget_stand_ins() -> None:
    """Makes a real apex import its norms' extension anew, for the next run of `verify`."""
    if norms := sys.modules.get("apex.normalization.fused_layer_norm"):
        vars(norms)["fused_layer_norm_cuda"] = None


PATCHES: tuple[Patch | StandIn, ...] = (
    StandIn("apex", "apex", _package),
    *(StandIn("apex", name, partial(_submodule, name), _apex_needs_help) for name in _SUBMODULES),
    Patch("apex", "apex.optimizers", _plan_unbuilt),
    Patch("apex", "apex.multi_tensor_apply", _plan_unbuilt),
    StandIn("apex", "amp_C", _amp_c, partial(_is_missing, "amp_C"), shadows=True),
    StandIn("accumulation", _GRADIENT_SUMS, _gradient_sums, _lacks_sums, True, is_fusion=True),
    # The forks only import it, and with an apex Megatron-LM does not start without it.
    StandIn("apex", _GRADIENT_SUMS, _gradient_sums, partial(_is_missing, _GRADIENT_SUMS), True),
)
