"""Megatron's and apex's compiled extension modules, with their signatures, on our kernels.

With `kernels` or `extension-kernels` disabled they compute in plain torch instead.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.backends import use_backend
from megatron_kernels.megatron.patching import StandIn, record
from megatron_kernels.ops.norm import norm_backward, norm_forward
from megatron_kernels.ops.softmax import softmax_backward, softmax_forward

OUR_KERNELS = "extension-kernels"  # as a name to disable
_SERVED = ("softmax", "norm")

Scale = float | Tensor  # the forks pass a 0-d CPU tensor, often of integers
Shape = Sequence[int]
Functions = Mapping[str, Any]


def _softmax(x: Tensor, mask: Tensor | None, scale: Scale, causal: bool = False) -> Tensor:
    return softmax_forward(x, mask, float(scale), causal, 0.0, None)[0]


def _softmax_backward(dy: Tensor, y: Tensor, scale: Scale, causal: bool = False) -> Tensor:
    return softmax_backward(dy, y, float(scale), causal)


def _axes(x: Tensor, shape: Shape) -> int:
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ValueError(f"normalized_shape is {list(shape)}, but must end x's {list(x.shape)}")
    return len(shape)


def _norm_forward(
    x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> list[Tensor]:
    dtype = x.dtype if weight is None else weight.dtype
    y, mean, rstd = norm_forward(x, weight, bias, eps, rms, False, dtype, _axes(x, shape))
    return [y, rstd] if rms else [y, mean, rstd]


def _norm_backward(
    dy: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    from_output: bool,
) -> list[Tensor]:
    axes = _axes(saved, shape)
    gradients = norm_backward(
        dy, saved, mean, rstd, weight, bias, eps, rms, False, from_output, saved.dtype, axes
    )
    return [
        each for each, of in zip(gradients, (saved, weight, bias), strict=True) if of is not None
    ]


def _rms_norm(x: Tensor, shape: Shape, w: Tensor, eps: float) -> list[Tensor]:
    return _norm_forward(x, shape, w, None, eps, rms=True)


_layer_norm = partial(_norm_forward, rms=False)
_MASKED: Functions = {"forward": _softmax, "backward": _softmax_backward}
# `me` is apex's memory_efficient: `x` is then the output. Older versions of apex do not pass it.
_LAYER_NORM: Functions = {
    "forward_affine": _layer_norm,
    "backward_affine": lambda dy, mean, rstd, x, shape, w, bias, eps, me=False: _norm_backward(
        dy, mean, rstd, x, shape, w, bias, eps, False, me
    ),
}
_MODULES: dict[str, Functions] = {
    "scaled_upper_triang_masked_softmax_cuda": {
        "forward": lambda x, scale: _softmax(x, None, scale, causal=True),
        "backward": partial(_softmax_backward, causal=True),
    },
    # Callers require their sizes to be multiples of get_batch_per_block.
    "scaled_masked_softmax_cuda": {**_MASKED, "get_batch_per_block": lambda sq, sk, b, np: 1},
    "generic_scaled_masked_softmax_cuda": _MASKED,
    "scaled_softmax_cuda": {**_MASKED, "forward": lambda x, scale: _softmax(x, None, scale)},
    "fused_mix_prec_layer_norm_cuda": _LAYER_NORM,
    "fused_layer_norm_cuda": {
        **_LAYER_NORM,
        "forward": lambda x, shape, eps: _norm_forward(x, shape, None, None, eps, False),
        "forward_affine_mixed_dtypes": _layer_norm,
        "backward": lambda dy, mean, rstd, x, shape, eps, me=False: _norm_backward(
            dy, mean, rstd, x, shape, None, None, eps, False, me
        )[0],
        "rms_forward": lambda x, shape, eps: _norm_forward(x, shape, None, None, eps, True),
        "rms_forward_affine": _rms_norm,
        "rms_forward_affine_mixed_dtypes": _rms_norm,
        "rms_backward": lambda dy, rstd, x, shape, eps, me=False: _norm_backward(
            dy, None, rstd, x, shape, None, None, eps, True, me
        )[0],
        "rms_backward_affine": lambda dy, rstd, x, shape, w, eps, me=False: _norm_backward(
            dy, None, rstd, x, shape, w, None, eps, True, me
        ),
    },
}


def _torch_layer_norm(x: Tensor, shape: Shape, w: Tensor, bias: Tensor, eps: float) -> list[Tensor]:
    y, mean, rstd = torch.native_layer_norm(x, shape, w.to(x.dtype), bias.to(x.dtype), eps)
    return [y.to(w.dtype), mean, rstd]


def _torch_layer_norm_backward(
    dy: Tensor, mean: Tensor, rstd: Tensor, x: Tensor, shape: Shape, w: Tensor, bias: Tensor, _: Any
) -> list[Tensor]:
    dx, dw, dbias = torch.ops.aten.native_layer_norm_backward(
        dy.to(x.dtype), x, shape, mean, rstd, w.to(x.dtype), bias.to(x.dtype), [True] * 3
    )
    return [dx, dw.to(w.dtype), dbias.to(w.dtype)]


def _by_formula(function: Callable[..., Any], *args: Any) -> Any:
    with use_backend("torch"):
        return function(*args)


def _contents(module: str) -> Mapping[str, object]:
    if OUR_KERNELS not in record.disabled:
        return _MODULES[module]
    # BigScience has no other LayerNorm, and our formula would make a slow baseline.
    if module == "fused_mix_prec_layer_norm_cuda":
        return {"forward_affine": _torch_layer_norm, "backward_affine": _torch_layer_norm_backward}
    return {name: partial(_by_formula, function) for name, function in _MODULES[module].items()}


def still_run() -> list[str]:
    """Returns the fusions that are off or refused, but whose kernels these stand-ins still run."""
    if {"extensions", OUR_KERNELS} & record.disabled:
        return []
    return [name for name in _SERVED if name in {*record.off, *record.refused}]


def names_to_disable(fusions: Sequence[str]) -> str:
    """Returns the list for `--disable` with which no kernel of these fusions runs."""
    return ",".join([*fusions, *[OUR_KERNELS] * any(name in fusions for name in _SERVED)])


def note() -> str | None:
    if not (left := still_run()):
        return None
    return (
        f"wherever the fork's own {' or '.join(left)} calls a compiled extension, that is still "
        f"our kernel; `--disable {OUR_KERNELS}` makes it plain torch"
    )


PATCHES = tuple(
    StandIn("extensions", module, partial(_contents, module), offered=lambda: True, shadows=True)
    for module in _MODULES
)
