"""The forks' attention masks. A causal one is recognised, and the kernels then read no mask."""

from typing import Any, NamedTuple

import torch

from megatron_kernels.checks.calls import is_capturing


class Masking(NamedTuple):
    mask: torch.Tensor | None
    causal: bool


class _Seen(NamedTuple):
    mask: torch.Tensor  # held so that no other tensor can take its address
    key: tuple[object, ...]
    hides_future: bool
    hides_only_future: bool


_last: _Seen | None = None


def is_causal(mask_type: Any) -> bool:
    return bool(mask_type.name == "causal")  # a fork has several AttnMaskType classes


def crop(mask: torch.Tensor | None, sq: int, sk: int) -> torch.Tensor | None:
    """Crops a mask to square scores that are smaller than it, as under curriculum learning."""
    if mask is None or sq != sk or mask.dim() < 2 or min(mask.shape[-2:]) <= sq:
        return mask
    return mask[..., :sq, :sk]


def simplify(mask: torch.Tensor | None, sq: int, sk: int) -> Masking:
    """The cheapest equivalent of the mask given to a layer whose type is causal.

    The type alone does not settle it: --reset-attention-mask hides more than the future, and
    nothing keeps a script from hiding less. Looking waits for the device, so the answer is kept
    for the other layers that get the same mask.
    """
    global _last
    if mask is None:
        return Masking(None, causal=True)
    if mask.shape[-2:] != (sq, sk) or not _can_look_at(mask):
        return Masking(mask, causal=False)
    key = (mask.device, mask.data_ptr(), mask.shape, mask.stride(), mask._version)
    seen = _last
    if seen is None or seen.key != key:
        future = torch.ones(sq, sk, dtype=torch.bool, device=mask.device).triu_(sk - sq + 1)
        hidden = mask.bool()
        answers = torch.stack([(hidden >= future).all(), (hidden == future).all()]).tolist()
        seen = _last = _Seen(mask, key, *answers)
    return Masking(None if seen.hides_only_future else mask, seen.hides_future)


def _can_look_at(mask: torch.Tensor) -> bool:
    """Returns whether the mask's values may be read now, and the answer remembered.

    They may not while a graph is recorded, since it will be replayed on other values.
    """
    return not (
        torch.compiler.is_compiling()
        or mask.is_inference()  # has no version counter
        or is_capturing(mask.device)
    )
