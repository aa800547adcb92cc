"""Finds out what a dense mask means, so that a kernel need not read it. True hides a key."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megatron_kernels.attention.documents import DocumentMask, Documents
from megatron_kernels.checks.calls import is_capturing

T = TypeVar("T")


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
_studied, _dense_biases = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_biases = WeakIdKeyDictionary()  # by the documents' bounds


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
    if is_capturing(mask.device):
        return Sight(True, for_graph(dense, sq, sk))
    if mask.shape[-2:] != (sq, sk) or not _can_look_at(mask):
        return Sight(False, dense)
    found = _once(_studied, dense, mask._version, lambda: _study(dense.bool()))
    causal, hides_more, documents = found
    return Sight(causal, dense if hides_more else None, documents)


def _once(known: WeakIdKeyDictionary, mask: Tensor, state: Hashable, compute: Callable[[], T]) -> T:
    """Returns `compute()`, which is kept for the same view of this mask in the same state."""
    view = mask.data_ptr(), mask.shape, mask.stride(), state
    if known.get(storage := mask.untyped_storage(), [None])[0] != view:
        known[storage] = view, compute()
    return known[storage][1]


def for_graph(mask: Tensor, sq: int, sk: int) -> Tensor:
    """Returns a causal layer's mask with the future hidden, for a graph that is being captured.

    Megatron-LM replays such a graph with an empty mask where it means "just causal".
    """
    return mask.bool() | _future(sq, sk, mask.device)


def _future(sq: int, sk: int, device: torch.device) -> Tensor:
    return torch.ones(sq, sk, dtype=torch.bool, device=device).triu_(sk - sq + 1)


def bias(sight: Sight, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns documents or a window as a term of the scores, one tensor for all the layers.

    Each would otherwise keep a copy of its own for the backward pass.
    """
    if is_capturing(device):  # in which nothing is computed that could be kept
        return _bias(sight, length, dtype, device)
    if sight.documents is None:
        return _window_bias(sight, length, dtype, device)
    biases, key = _biases.setdefault(sight.documents.bounds, {}), (sight.window, dtype)
    if key not in biases:
        biases[key] = _bias(sight, length, dtype, device)
    return biases[key]


def _bias(sight: Sight, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        hidden = sight.hidden(length, length, device)
        assert hidden is not None
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden.bool(), -torch.inf)


_window_bias = functools.lru_cache(maxsize=2)(_bias)


def dense_bias(sight: Sight, sq: int, sk: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns `bias` for any mask, and the queries that see no key. In the bias, they see all."""
    mask = cast(Tensor, sight.mask)

    def compute() -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            hidden = cast(Tensor, sight.hidden(sq, sk, mask.device)).bool()
            blind = hidden.all(-1, keepdim=True)
            # The kernels take only four axes, the last of them dense.
            shape = (1,) * (4 - hidden.dim()) + tuple(hidden.shape)
            term = torch.zeros(shape, dtype=dtype, device=mask.device)
            return term.masked_fill_(hidden & ~blind, -torch.inf), blind

    if type(mask) is not Tensor or is_capturing(mask.device) or not _can_look_at(mask):
        return compute()
    return _once(_dense_biases, mask, (mask._version, sight.window, sq, sk, dtype), compute)


def _study(hidden: Tensor) -> tuple[bool, bool, Documents | None]:
    """Returns whether a mask hides the future, whether it differs from that, and its documents."""
    sq, sk = hidden.shape[-2:]
    future = _future(sq, sk, hidden.device)
    causal, differs = torch.stack([(hidden >= future).all(), (hidden != future).any()]).tolist()
    if not (causal and differs and sq == sk and hidden.shape[1:-2] == (1,)):
        return causal, differs, None
    # A token starts a document if it does not see the one before.
    documents = Documents.starting_at(F.pad(hidden[:, 0].diagonal(-1, 1, 2), (1, 0), value=True))
    return True, True, documents if torch.equal(documents.hidden(), hidden) else None


def _can_look_at(mask: Tensor) -> bool:
    """Says whether the mask's values may be read now, and an edit to them would be noticed."""
    return not (torch.compiler.is_compiling() or mask.is_inference())
