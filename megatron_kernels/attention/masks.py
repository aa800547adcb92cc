"""Finds out what a dense mask means, so that a kernel need not read it. True hides a key."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megatron_kernels.attention.documents import DocumentMask, Documents
from megatron_kernels.checks.calls import is_capturing


class Sight(NamedTuple):
    """Which keys a query sees. With `documents`, the mask hides just what they do."""

    causal: bool = True  # it sees none of the future
    mask: Tensor | None = None
    documents: Documents | None = None
    window: int | None = None  # it sees itself and at most this many earlier keys

    def hidden(self, queries: int, keys: int, device: torch.device) -> Tensor | None:
        """Returns it as one dense mask, or None if `causal` says it all."""
        mask = self.documents.hidden() if self.mask is None and self.documents else self.mask
        if self.window is None:
            return mask
        near = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device)
        far = near.tril_(keys - queries).triu_(keys - queries - self.window).logical_not_()
        return far if mask is None else far | mask.bool()


# For a mask's storage: which view of it was looked at, and what was found.
_studied = WeakIdKeyDictionary()


def crop(mask: Tensor | None, sq: int, sk: int) -> Tensor | None:
    """Crops a mask to square scores that are smaller than it, as under curriculum learning."""
    if mask is None or sq != sk or mask.dim() < 2 or min(mask.shape[-2:]) <= sq:
        return mask
    return mask[..., :sq, :sk]


def of_causal_layer(mask: Tensor | None, sq: int, sk: int) -> Sight:
    """Returns the cheapest equivalent of the mask that a causal layer is given.

    The layer's type does not settle it: --reset-attention-mask hides more than the future, and
    nothing keeps a script from hiding less. Looking waits for the device, so the answer is kept
    for the other layers that get the same mask.
    """
    if mask is None:
        return Sight()
    if isinstance(mask, DocumentMask) and mask.is_unedited():
        return Sight(documents=mask.contents.documents)
    dense = mask.built() if isinstance(mask, DocumentMask) else mask
    if mask.shape[-2:] != (sq, sk) or not _can_look_at(mask):
        return Sight(False, dense)
    view = dense.data_ptr(), dense.shape, dense.stride(), mask._version
    if _studied.get(storage := dense.untyped_storage(), [None])[0] != view:
        _studied[storage] = view, _study(dense.bool())
    causal, hides_more, documents = _studied[storage][1]
    return Sight(causal, dense if hides_more else None, documents)


def _study(hidden: Tensor) -> tuple[bool, bool, Documents | None]:
    """Returns whether a mask hides the future, whether it differs from that, and its documents."""
    sq, sk = hidden.shape[-2:]
    future = torch.ones(sq, sk, dtype=torch.bool, device=hidden.device).triu_(sk - sq + 1)
    causal, differs = torch.stack([(hidden >= future).all(), (hidden != future).any()]).tolist()
    if not (causal and differs and sq == sk and hidden.shape[1:-2] == (1,)):
        return causal, differs, None
    # A token starts a document if it does not see the one before.
    documents = Documents.starting_at(F.pad(hidden[:, 0].diagonal(-1, 1, 2), (1, 0), value=True))
    return True, True, documents if torch.equal(documents.hidden(), hidden) else None


def _can_look_at(mask: Tensor) -> bool:
    """Returns whether the mask's values may be read now, and the answer remembered.

    They may not while a graph is recorded, since it will be replayed on other values.
    """
    has_no_version = mask.is_inference()
    return not (torch.compiler.is_compiling() or has_no_version or is_capturing(mask.device))
