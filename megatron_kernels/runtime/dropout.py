"""The random bits of every op with dropout. csrc/common/dropout.h makes the same ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kernels.runtime import prebuild, traced
from megatron_kernels.runtime.arguments import check_like, check_range
from megatron_kernels.runtime.launch import Launch
from megatron_kernels.runtime.structs import Pointer, UInt32

_LEVELS = 2**16  # an element gets 16 bits
_WORD = 2**32 - 1


class Params(NamedTuple):
    seed: Pointer
    threshold: UInt32
    keep_scale: float


def draw_seed(name: str, p: float, device: torch.device) -> Tensor | None:
    """Draws two seed words from the device's generator, or returns None if nothing is dropped.

    They stay on the device, so that a replayed CUDA graph draws new ones.
    """
    check_range(name, p, 0, 1)
    if not traced.is_unknown(p) and p == 0:
        return None
    if not torch.compiler.is_compiling() and prebuild.state.recording is not None:
        return torch.zeros(2, dtype=torch.int64, device=device)
    return torch.randint(2**62, (2,), dtype=torch.int64, device=device)


def check(p: float, seed: Tensor | None) -> None:
    check_range("p", p, 0, 1)
    check_like("seed", seed, (2,), torch.int64)
    if seed is None and not traced.is_unknown(p) and p > 0:
        raise ValueError(f"p is {p}, so seed must be a tensor and not None")


def params(launch: Launch, p: float, seed: Tensor | None) -> Params:
    return Params(launch.values(seed), _threshold(p) << 16, _keep_scale(p))


def formula(values: Tensor, p: float, seed: Tensor | None) -> Tensor:
    if seed is None:
        return values
    counters = torch.arange(-(-values.numel() // 8), device=values.device)
    words = torch.stack(philox(0 * seed[0], seed[0] + counters, seed[1]), dim=1)
    bits = torch.stack([words & 0xFFFF, words >> 16], dim=2).flatten()[: values.numel()]
    kept = bits.view(values.shape) >= _threshold(p)
    return values * (kept.to(values.dtype) * _keep_scale(p))


def philox(key: Tensor, counter_low: Tensor, counter_high: Tensor) -> list[Tensor]:
    """Philox4x32-10, from int64 halves to four 32-bit words."""
    key0, key1 = _halves(key)
    c0, c1, c2, c3 = *_halves(counter_low), *_halves(counter_high)
    for _ in range(10):
        low0, high0 = _halves(c0 * 0xD2511F53)  # wraps, which keeps all 64 bits
        low2, high2 = _halves(c2 * 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ key0, low2, high0 ^ c3 ^ key1, low0
        key0, key1 = (key0 + 0x9E3779B9) & _WORD, (key1 + 0xBB67AE85) & _WORD
    return [c0, c1, c2, c3]


def _halves(value: Tensor) -> tuple[Tensor, Tensor]:
    return value & _WORD, (value >> 32) & _WORD


def _threshold(p: float) -> int:
    return min(round(p * _LEVELS), _LEVELS - 1)


def _keep_scale(p: float) -> float:
    """Returns the factor for kept elements. It uses the rounded rate, so that the mean is kept."""
    return _LEVELS / (_LEVELS - _threshold(p)) if p < 1 else 0.0
