"""Megatron's FusedScaleMaskSoftmax on our kernel, at any shape."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.attention import masks
from megatron_kernels.attention.masks import Sight
from megatron_kernels.megatron.patching import Function, Fusion, Patch, Plan, Session, plain

NAME, FIX, CLASS = "softmax", "softmax-masks", "FusedScaleMaskSoftmax"
_APPLY_MASK = "attention_mask_func"
_MAKE_WINDOW = "get_sliding_window_causal_mask"


def probabilities(
    session: Session, softmax: Any, scores: Tensor, mask: Tensor | None, rate: float = 0.0
) -> Tensor:
    """Returns what the fork's `softmax` module gives, followed by dropout at this rate."""
    sight = sight_of(softmax, mask, *scores.shape[-2:])
    mask = sight.hidden(scores.shape[-2], scores.shape[-1], scores.device)
    options = {"scale": 1.0 if softmax.scale is None else softmax.scale, "causal": sight.causal}
    return session.run(NAME, mk.scaled_masked_softmax, scores, mask, **options, dropout_p=rate)


def is_causal(module: Any) -> bool:
    return bool(module.attn_mask_type.name == "causal")  # a fork has several AttnMaskType classes


def sight_of(softmax: Any, mask: Tensor | None, queries: int, keys: int) -> Sight:
    """Returns which keys this softmax module lets a query see, if there is no `obstacle`."""
    mask = masks.crop(mask, queries, keys)
    sight = masks.of_causal_layer(mask, queries, keys) if is_causal(softmax) else Sight(False, mask)
    if (window := softmax.__dict__.get("window_size")) is None:
        return sight
    hides_nothing_more = sight.causal and window[0] >= keys - 1
    return sight if hides_nothing_more else sight._replace(causal=True, window=window[0])


def obstacle(session: Session, softmax: Any, mask: Tensor | None, patch: str) -> str | None:
    """Returns why our kernels cannot apply this mask or this module's window, or None."""
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        return f"the mask is {mask.dtype}; pass a bool one"
    if (window := softmax.__dict__.get("window_size")) is None:
        return None
    if window[0] < 0 or window[1] != 0:
        return "a layer's window is not of the last few keys"
    return plain.unknown_code(session, patch, softmax.mask_func.__module__, _MAKE_WINDOW)


def is_fused(session: Session, softmax: Any, mask: Tensor | None, *sizes: int) -> bool:
    """Returns whether our kernel may compute this softmax module's result for this mask.

    If not, the fork runs its torch code, which obeys any edit to the masks.
    """
    if not session.holds(NAME):
        return False
    if not softmax.scaled_masked_softmax_fusion:
        return session.decline(NAME, "--no-masked-softmax-fusion")
    if not (
        plain.is_stock(session, softmax, NAME, CLASS) and has_known_mask(session, softmax, NAME)
    ):
        return False
    why = obstacle(session, softmax, mask, NAME)
    return not why or session.decline(NAME, why)


def has_known_mask(session: Session, softmax: Any, patch: str) -> bool:
    home = getattr(softmax.mask_func, "__module__", "")
    is_forks = session.originals.has(softmax.mask_func, home, _APPLY_MASK)
    known = is_forks and not plain.unknown_code(session, patch, home, _APPLY_MASK)
    return known or session.decline(patch, "its mask_func is not the fork's", softmax)


def expect_known_calls(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, f"{CLASS}.forward", f"{CLASS}.forward_fused_softmax")


def expect_known_formula(utilities: str, plan: Plan, module: ModuleType) -> None:
    """Checks the torch code that says what the fork means by a mask, a scale and a softmax."""
    plan.expect_known(module, f"{CLASS}.forward_torch_softmax")
    plan.expect_known(utilities, _APPLY_MASK)
    if hasattr(getattr(module, CLASS), "get_causal_mask"):
        plan.expect_known(module, f"{CLASS}.get_causal_mask")
    if hasattr(module, "get_default_causal_mask"):
        plan.expect_known(utilities, "get_default_causal_mask")
        plan.watch(module.__name__, "get_default_causal_mask")
    plan.watch(module.__name__, _MAKE_WINDOW)


def _plan(plan: Plan, module: ModuleType) -> None:
    expect_known_calls(plan, module)
    cls = getattr(module, CLASS)
    plan.forward(cls, "is_kernel_available", lambda session, _, *args: is_fused(session, *args))
    plan.substitute(cls, "forward_fused_softmax", probabilities)


def _gate(theirs: Function, softmax: Any, mask: Any, *sizes: Any, **named: Any) -> Any:
    """Keeps the fork from its own kernel where that would ignore a window or a mask."""
    if softmax.__dict__.get("window_size") is not None:
        return False
    is_available = theirs(softmax, mask, *sizes, **named)
    if is_available and isinstance(mask, Tensor) and is_causal(softmax):
        sight = sight_of(softmax, mask, *sizes[2:4])
        return sight.mask is None and sight.documents is None
    return is_available


def fusions(module: str, utilities: str) -> list[Patch]:
    """Returns the patches of the class in `module`, whose masks `utilities` builds and applies.

    The formula is checked by a Fusion of its own. If it has been edited, the first Fusion is still
    in place, and sends every call to that edited torch code and none to the fork's kernel.
    `_gate` is for jobs in which both are disabled.
    """
    return [
        Patch.wrapping(FIX, module, f"{CLASS}.is_kernel_available", _gate),
        Fusion(NAME, module, _plan),
        Fusion(NAME, module, partial(expect_known_formula, utilities)),
    ]
