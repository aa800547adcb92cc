"""Transformer Engine's compiled extension in plain torch, as far as a dense model needs it.

It has no FP8, and no fused attention, as on an MI250X. Each kernel computes in fp32.
"""

import functools

import torch
from multi_tensor import multi_tensor_adam, multi_tensor_l2norm, multi_tensor_scale  # noqa: F401


class _Absent(type):
    """Any other name of the extension: it can be imported and read as an enum, but not called."""

    def __getattr__(cls, member):
        if member.startswith("_"):
            raise AttributeError(member)
        return member

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"the tests have no replacement for {cls.__name__}")


@functools.cache
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name, (), {})


_DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def get_cudnn_version():
    return 0


def get_fused_attn_backend(*_):
    return "NVTE_No_Backend"


def generic_gemm(a, a_transposed, b, b_transposed, out, quantizer, dtype, bias, *rest, **named):
    """The layouts are cuBLAS's, so this is `b @ a`. In a backward pass, `bias` asks for a sum."""
    _, gelu, _, is_backward, _, _, accumulate, _ = rest
    assert not (quantizer or gelu or named["comm_overlap"])
    left, right = b.float(), a.float().flatten(0, -2)
    left = left.flatten(0, -2).T if b_transposed else left
    product = named["alpha"] * left @ (right.T if a_transposed else right)
    bias_gradient = None
    if bias is not None and is_backward:
        bias_gradient = left.sum(-1).to(b.dtype)
    elif bias is not None:
        product += bias
    if out is None:
        return product.to(_DTYPES.get(dtype, a.dtype)), bias_gradient, None, None
    if accumulate:
        product += named["beta"] * out.view_as(product)
    return out.copy_(product.view_as(out)), bias_gradient, None, None


def _normalize(x, mean, weight, bias, eps, out, quantizer, dtype, _margin, zero_centered):
    assert out is quantizer is None
    centered = x.float() - mean
    rstd = (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = centered * rstd * (weight.float() + zero_centered) + bias
    return y.to(_DTYPES[dtype]), rstd.flatten()


def layernorm_fwd(x, weight, bias, *options):
    mean = x.float().mean(-1, keepdim=True)
    y, rstd = _normalize(x, mean, weight, bias, *options)
    return y, mean.flatten(), rstd


def rmsnorm_fwd(x, weight, *options):
    y, rstd = _normalize(x, 0, weight, 0, *options)
    return y, None, rstd


def _norm_gradients(dy, centered, rstd, weight, zero_centered):
    normal = centered * rstd[:, None]
    dy = dy.float().reshape_as(normal)
    scaled = dy * (weight.float() + zero_centered)
    dx = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd[:, None]
    return dx, (dy * normal).sum(0).to(weight.dtype), dy.sum(0).to(weight.dtype)


def layernorm_bwd(dy, x, mean, rstd, weight, _margin, zero_centered):
    centered = x.flatten(0, -2).float() - mean[:, None]
    dx, dweight, dbias = _norm_gradients(dy, centered, rstd, weight, zero_centered)
    return (dx - dx.mean(-1, keepdim=True)).to(x.dtype).view_as(x), dweight, dbias


def rmsnorm_bwd(dy, x, rstd, weight, _margin, zero_centered):
    dx, dweight, _ = _norm_gradients(dy, x.flatten(0, -2).float(), rstd, weight, zero_centered)
    return dx.to(x.dtype).view_as(x), dweight


def scaled_masked_softmax_forward(x, mask, scale):
    return (x.float() * scale).masked_fill(mask, -10000).softmax(-1).to(x.dtype)


def scaled_masked_softmax_backward(dy, y, scale):
    product = dy.float() * y
    return (scale * (product - y * product.sum(-1, keepdim=True))).to(y.dtype)


def fused_rope_forward(x, angles, starts, layout, interleaved, *_):
    assert (starts, layout, interleaved) == (None, "NVTE_SBHD", False)
    angles, width = angles[: len(x)], angles.shape[-1]
    turned, rest = x[..., :width].float(), x[..., width:]
    first, second = turned.chunk(2, -1)
    turned = turned * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
    return torch.cat([turned.to(x.dtype), rest], -1)


def fused_rope_backward(dy, angles, *options):
    options = options if len(options) == 6 else (None, *options)  # 2.8 does not pass `starts`
    return fused_rope_forward(dy, -angles, *options)


def swiglu(x, _quantizer):
    gate, value = x.float().chunk(2, -1)
    return (torch.nn.functional.silu(gate) * value).to(x.dtype)


def dswiglu(dy, x, _quantizer):
    return torch.func.vjp(lambda x: swiglu(x, None), x)[1](dy)[0]
