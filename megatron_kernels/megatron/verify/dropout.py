"""Watches one step with dropout on, and compares the masks of two runs.

Our kernels drop other elements than torch does. So what is compared is each call's rate and scale,
and which calls have the same mask: a recomputed one must, and other ranks only as in the fork.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.attention import choice, kernels, masks
from megatron_kernels.megatron.patching import is_a

Op = Callable[..., Any]
# A call's dropout rate, and a function that returns its mask times its scale.
Probe = tuple[float, Callable[[], Tensor]]


class Drop(NamedTuple):
    rate: float  # that was asked for
    obeys: bool  # whether the share that was dropped, and the scale of the rest, fit that rate
    mask: int  # a hash


def switch_on(modules: Iterable[Any], attention: float, hidden: float, fuses_sums: bool) -> None:
    for module in modules:
        state = vars(module)
        if hasattr(getattr(module, "attention_dropout", None), "p"):
            module.attention_dropout.p = attention
        if is_a(module, "FlashAttention"):
            state["dropout_p"] = attention
        if "bias_dropout_fusion" in state:
            state["hidden_dropout"] = hidden
            # The fork's TorchScript cannot be watched.
            state["bias_dropout_fusion"] &= fuses_sums
        elif "hidden_dropout" in state and "config" in state:  # a layer of megatron-core
            state["hidden_dropout"] = hidden
            state["config"].bias_dropout_fusion &= fuses_sums


def _of_torch(
    op: Op, input: Tensor, p: float = 0.5, training: bool = True, *_: Any, **__: Any
) -> Probe:
    return p * training, lambda: op(input.new_ones(min(input.numel(), 2**20)), p)


def _of_sum(
    op: Op, x: Tensor, _: Any, residual: Tensor, p: float, training: bool, **norm: Any
) -> Probe:
    def total() -> Tensor:
        result = op(torch.ones_like(x), None, torch.zeros_like(residual), p, training, **norm)
        return result[1] if norm else result

    return p * training, total


def _of_softmax(op: Op, x: Tensor, *_: Any, dropout_p: float, **options: Any) -> Probe:
    call = partial(op, torch.zeros_like(x[:1, :1]), None, **options)
    return dropout_p, lambda: _ratio(call(dropout_p=dropout_p), call())


def _of_attention(
    op: Op, verdict: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, rate: float, *rest: Any
) -> Probe:
    """Returns the probe of an attention call.

    With the identity for V, its result is the probabilities.
    """
    length, (sight, slopes) = min(len(q), q.shape[-1]), rest or (kernels.CAUSAL, None)
    identity = torch.eye(length, v.shape[-1]).to(v)[:, None, None].repeat(1, *v.shape[1:3], 1)
    call = partial(op, verdict, 0 * q[:length], 0 * k[:length], identity, scale)
    sight = sight._replace(mask=masks.crop(sight.mask, length, length), documents=None)
    return rate, lambda: _ratio(call(rate, sight, slopes), call(0.0, sight, slopes))


def _of_trial(*_: Any) -> Probe:
    """Hides the calls of a kernel's trial, which are not the model's."""
    return 0.0, lambda: torch.empty(0)


def _ratio(dropped: Tensor, whole: Tensor) -> Tensor:
    seen = whole > whole.amax(-1, keepdim=True) / 16
    return dropped[seen].float() / whole[seen].float()


_PROBES: dict[tuple[Any, str], Callable[..., Probe]] = {
    (F, "dropout"): _of_torch,
    (mk, "bias_dropout_add"): _of_sum,
    (mk, "bias_dropout_add_layer_norm"): _of_sum,
    (mk, "bias_dropout_add_rms_norm"): _of_sum,
    (mk, "scaled_masked_softmax"): _of_softmax,
    (kernels, "attend"): _of_attention,
    (choice, "examine"): _of_trial,
}


@contextlib.contextmanager
def watched(device: torch.device, dtype: torch.dtype) -> Iterator[list[Drop]]:
    """Before each call that drops, makes the same call on values that show its mask."""
    drops: list[Drop] = []
    inside = False

    def watch(op: Op, probe: Callable[..., Probe], *args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside:
            return op(*args, **kwargs)
        inside = True
        try:
            gpus = ([], "cuda") if device.type == "cpu" else ([device], device.type)
            with torch.no_grad(), torch.random.fork_rng(gpus[0], device_type=gpus[1]):
                rate, mask = probe(op, *args, **kwargs)
                drops.extend([_describe(rate, mask().flatten(), dtype)] if rate else [])
            return op(*args, **kwargs)
        finally:
            inside = False

    with contextlib.ExitStack() as restore:
        for (owner, name), probe in _PROBES.items():
            watching = partial(watch, getattr(owner, name), probe)
            restore.enter_context(mock.patch.object(owner, name, watching))
        yield drops


def _describe(rate: float, factors: Tensor, dtype: torch.dtype) -> Drop:
    kept = factors.nonzero()
    chance = 2**-8 + 6 * math.sqrt(rate * (1 - rate) / len(factors))  # flash attention draws bytes
    has_rate = abs(1 - len(kept) / len(factors) - rate) <= chance
    scale = float(factors[kept].float().mean()) * (1 - rate)
    has_scale = abs(scale - 1) <= 2**-7 + 2 * torch.finfo(dtype).eps
    return Drop(rate, has_rate and has_scale, int(kept.square().sum()))


def failures(fused: Sequence[list[Drop]], unfused: Sequence[list[Drop]]) -> list[str]:
    """Returns how the two runs' dropout differs. Each argument has the calls of every rank."""

    def rates(ranks: Sequence[list[Drop]]) -> list[list[float]]:
        return [[drop.rate for drop in rank] for rank in ranks]

    if rates(fused) != rates(unfused):
        return ["dropout is not applied where the fork applies it, or not at its rate"]
    if not all(drop.obeys for rank in fused for drop in rank):
        return ["dropout drops another share than its rate, or scales the rest wrongly"]
    if list(map(_repeats, fused)) != list(map(_repeats, unfused)):
        return ["dropout does not repeat its masks where the fork does, as in recomputation"]
    if _shared_between_ranks(fused) != _shared_between_ranks(unfused):
        return ["dropout masks do not differ between the ranks as the fork's do"]
    return []


def _repeats(drops: Iterable[Drop]) -> list[int]:
    """Returns, for each call, the place of the first one that has its mask."""
    first: dict[int, int] = {}
    return [first.setdefault(drop.mask, place) for place, drop in enumerate(drops)]


def _shared_between_ranks(ranks: Sequence[list[Drop]]) -> list[list[int]]:
    """Returns, for the first call of every rank, then the second and so on, which share a mask.

    Other pairs of calls are not compared. On a CPU, a rank that loads data draws from dropout's
    generator, so its masks can be those of a later call on another rank.
    """
    return [_repeats(filter(None, calls)) for calls in zip_longest(*ranks)]
