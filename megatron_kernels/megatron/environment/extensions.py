"""Megatron's and apex's compiled extension modules, with their signatures, on our kernels.

A fork's own class calls them where our forward has not taken its place. With `softmax` or `norm`
disabled, they compute in plain torch.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.patching import Session, StandIn
from megatron_kernels.ops.norm import norm_backward, norm_forward
from megatron_kernels.ops.softmax import softmax_backward, softmax_forward

Scale = float | Tensor  # the forks pass a 0-d CPU tensor, often of integers
Shape = Sequence[int]


def _backend(session: Session, fusion: str) -> contextlib.AbstractContextManager[Any]:
    if fusion in session.off or "extensions" not in session.applied:  # or it has been closed
        return mk.use_backend("torch")
    session.note(f"the fork's own {fusion} runs on our kernel, in place of its compiled extension")
    return contextlib.nullcontext()


def _softmax_module(session: Session, masked: bool = False, causal: bool = False) -> dict[str, Any]:
    def forward(x: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
        with _backend(session, "softmax"):
            with torch.enable_grad():  # so that the backward kernel is checked too
                session.check("softmax", mk.scaled_masked_softmax, x, mask, causal=causal)
            return softmax_forward(x, mask, float(scale), causal, 0.0, None)[0]

    def backward(dy: Tensor, y: Tensor, scale: Scale) -> Tensor:
        with _backend(session, "softmax"):
            return softmax_backward(dy, y, float(scale), causal)

    return {
        "forward": forward if masked else lambda x, scale: forward(x, None, scale),
        "backward": backward,
        "get_batch_per_block": lambda sq, sk, b, np: 1,  # so that the fork accepts any shape
    }


def _axes(x: Tensor, shape: Shape) -> int:
    if not shape or tuple(x.shape[-len(shape) :]) != tuple(shape):
        raise ValueError(f"normalized_shape is {list(shape)}, but must end x's {list(x.shape)}")
    return len(shape)


def _norm_forward(session: Session, rms: bool, x: Tensor, shape: Shape, *rest: Any) -> list[Tensor]:
    """Takes the weight and the bias, as far as the norm has them, and then epsilon."""
    *parameters, eps = rest
    weight, bias = [*parameters, None, None][:2]
    dtype, axes = x.dtype if weight is None else weight.dtype, _axes(x, shape)
    with _backend(session, "norm"):
        if axes == 1:
            with torch.enable_grad():
                op = mk.rms_norm if rms else mk.layer_norm
                session.check("norm", op, x, x.shape[-1], *parameters, out_dtype=dtype)
        y, mean, rstd = norm_forward(x, weight, bias, eps, rms, False, dtype, axes)
    return [y, rstd] if rms else [y, mean, rstd]


def _norm_backward(session: Session, rms: bool, dy: Tensor, *rest: Any) -> Any:
    """Takes the statistics, the input, and then the arguments of `_norm_forward` after its x.

    Newer versions of apex add `memory_efficient`, with which the output stands for the input.
    """
    given: Any = (None, *rest) if rms else rest
    mean, rstd, saved, shape, *others = given
    from_output = others.pop() if isinstance(others[-1], bool) else False
    *parameters, eps = others
    weight, bias = [*parameters, None, None][:2]
    options = eps, rms, False, from_output, saved.dtype, _axes(saved, shape)
    with _backend(session, "norm"):
        gradients = norm_backward(dy, saved, mean, rstd, weight, bias, *options)
    return list(gradients[: 1 + len(parameters)]) if parameters else gradients[0]


def _norm_module(session: Session) -> dict[str, Any]:
    functions: dict[str, Any] = {}
    for prefix, rms in (("", False), ("rms_", True)):
        for suffix in ("", "_affine", "_affine_mixed_dtypes"):
            functions[f"{prefix}forward{suffix}"] = partial(_norm_forward, session, rms)
            functions[f"{prefix}backward{suffix}"] = partial(_norm_backward, session, rms)
    return functions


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


def _mixed_precision_module(session: Session) -> dict[str, Any]:
    """BigScience's only LayerNorm. With `norm` off it is torch's kernel, not our slow formula."""
    by_torch = {"forward_affine": _torch_layer_norm, "backward_affine": _torch_layer_norm_backward}
    return by_torch if "norm" in session.off else _norm_module(session)


_MODULES: dict[str, Callable[[Session], Mapping[str, object]]] = {
    "scaled_upper_triang_masked_softmax_cuda": partial(_softmax_module, causal=True),
    "scaled_masked_softmax_cuda": partial(_softmax_module, masked=True),
    "generic_scaled_masked_softmax_cuda": partial(_softmax_module, masked=True),
    "scaled_softmax_cuda": _softmax_module,
    "fused_mix_prec_layer_norm_cuda": _mixed_precision_module,
    "fused_layer_norm_cuda": _norm_module,
}
PATCHES = tuple(
    StandIn("extensions", module, contents, offered=lambda: True, shadows=True)
    for module, contents in _MODULES.items()
)
