"""One call for each of the fused attention kernels that a machine may have."""

import functools
import importlib
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_kernels.attention import alibi, masks
from megatron_kernels.attention.alibi import Slopes
from megatron_kernels.attention.documents import Documents
from megatron_kernels.attention.masks import Sight

# The others are those of torch's scaled_dot_product_attention, by their names in SDPBackend.
VARLEN, FLASH_ATTN = "varlen_attn", "flash-attn"
CAUSAL = Sight()


class Verdict(NamedTuple):
    """Why a kind of call gets no fused kernel, or else how it is made."""

    obstacle: str | None = None
    takes_groups: bool = False
    kernel: str = "FLASH_ATTENTION"
    needs_copies: bool = False  # XPU's flash kernel takes no strided views


def attend(
    way: Verdict,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    rate: float = 0.0,
    sight: Sight = CAUSAL,
    slopes: Slopes | None = None,
) -> Tensor:
    """Returns a view of the kernel's result. A query that sees no key gets zeros."""
    if rate and not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        # A recomputed layer must drop the same scores twice, and torch's choice depends on this.
        with torch.enable_grad():
            q = q.detach().requires_grad_()
            return attend(way, q, k, v, scale, rate, sight, slopes).detach()
    if way.kernel == FLASH_ATTN:
        context = _flash_attn(q, k, v, scale, rate, sight, slopes)
    elif way.kernel == VARLEN:
        context = _varlen(way, *_prepared(way, q, k, v, slopes), scale, sight)
    else:
        arguments, options, blind = sdpa_call(way, q, k, v, sight, slopes)
        options |= {"dropout_p": rate, "scale": scale}
        with sdpa_kernel(getattr(SDPBackend, way.kernel)):
            context = F.scaled_dot_product_attention(*arguments, **options)
        context = (context if blind is None else context * ~blind).permute(2, 0, 1, 3)
    if rate and torch.version.hip:
        _skip_used_numbers(q)
    return context[..., : v.shape[-1]] if context.shape[-1] != v.shape[-1] else context


def sdpa_call(
    way: Verdict, q: Tensor, k: Tensor, v: Tensor, sight: Sight, slopes: Slopes | None
) -> tuple[list[Any], dict[str, Any], Tensor | None]:
    """Returns the arguments of torch's sdpa up to the mask, its options, and the blind queries.

    Those see no key, for which some kernels give NaN. So here they see all.
    """
    mask = blind = None
    if sight.mask is not None and sight.documents is None:
        mask, blind = masks.dense_bias(sight, len(q), len(k), q.dtype)
    elif sight.documents or sight.window is not None:
        mask = masks.bias(sight, len(q), q.dtype, q.device)
    options = {"is_causal": sight.causal and mask is None}
    options |= {"enable_gqa": True} if way.takes_groups else {}
    inputs = (x.permute(1, 2, 0, 3) for x in _prepared(way, q, k, v, slopes))
    return [*inputs, mask], options, blind


def _prepared(
    way: Verdict, q: Tensor, k: Tensor, v: Tensor, slopes: Slopes | None
) -> tuple[Tensor, Tensor, Tensor]:
    if slopes:
        extras = alibi.causal_features(slopes, len(q), len(k), q.dtype, q.device)
        q, k, v = map(alibi.append, (q, k, v), extras)
    if not way.takes_groups:
        k, v = repeated(k, q.shape[2]), repeated(v, q.shape[2])
    if way.needs_copies:
        q, k, v = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in (q, k, v))
    return q, k, v


def repeated(x: Tensor, heads: int) -> Tensor:
    """Returns K or V with a copy for each of Q's heads."""
    if x.shape[2] == heads:
        return x
    return x.unsqueeze(3).expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)


def _varlen(way: Verdict, q: Tensor, k: Tensor, v: Tensor, scale: float, sight: Sight) -> Tensor:
    function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    options = {"enable_gqa": True} if way.takes_groups else {}
    return _packed(function, q, k, v, sight, scale=scale, window_size=_window(sight), **options)


def _flash_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float, rate: float, sight: Sight, slopes: Slopes | None
) -> Tensor:
    package = importlib.import_module("flash_attn")
    options = {
        "dropout_p": rate,
        "softmax_scale": scale,
        "causal": True,
        "window_size": _window(sight),
        "alibi_slopes": _rates(slopes, scale, q.device) if slopes else None,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if sight.documents:
        return _packed(package.flash_attn_varlen_func, q, k, v, sight, **options)
    return package.flash_attn_func(*(x.transpose(0, 1) for x in (q, k, v)), **options).transpose(
        0, 1
    )


def _packed(function: Any, q: Tensor, k: Tensor, v: Tensor, sight: Sight, **options: Any) -> Tensor:
    """Calls a kernel that takes the tokens of all rows in one run, with the documents' bounds."""
    length, batch = q.shape[:2]
    bounds, longest, _, _ = sight.documents or Documents.one_a_row(batch, length, q.device)
    tokens = (x.transpose(0, 1).flatten(0, 1) for x in (q, k, v))
    context = function(*tokens, bounds, bounds, longest, longest, **options)
    return context.unflatten(0, (batch, length)).transpose(0, 1)


def _window(sight: Sight) -> tuple[int, int]:
    return -1 if sight.window is None else sight.window, 0


@functools.lru_cache(maxsize=256)
def _rates(slopes: Any, scale: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([slope * scale for slope in slopes], dtype=torch.float32, device=device)


def _skip_used_numbers(q: Tensor) -> None:
    """Advances the GPU's generator past all the numbers that ROCm's attention may have used.

    torch advances it by 32 a head, and its kernel uses up to one a score. The next call's mask
    would be a shifted copy of this one's.
    """
    if not torch.cuda.is_current_stream_capturing():  # a graph has no offset to set
        generator = torch.cuda.default_generators[q.get_device()]
        length, batch, heads, _ = q.shape
        generator.set_offset(generator.get_offset() + 4 * math.ceil(batch * heads * length**2 / 4))
