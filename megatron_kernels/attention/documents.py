"""Sequences that are packed with documents, each of which attends only to itself."""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.node import map_aggregate


class Documents(NamedTuple):
    bounds: Tensor  # int32: where each starts, counting row after row, and where the last ends
    longest: int  # or more
    batch: int
    length: int

    @classmethod
    def starting_at(cls, is_first: Tensor) -> "Documents":
        """`is_first` is [batch, sequence], and true for each row's first. Waits for the device."""
        bounds = F.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        return cls(bounds, int(bounds.diff().max()), *is_first.shape)

    @classmethod
    def ending_at(cls, is_last: Tensor) -> "Documents":
        return cls.starting_at(F.pad(is_last[:, :-1], (1, 0), value=True))

    @classmethod
    def one_a_row(cls, batch: int, length: int, device: torch.device) -> "Documents":
        bounds = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=device)
        return cls(bounds, length, batch, length)

    def hidden(self) -> Tensor:
        """Returns the dense mask, which is true for the future and for other documents."""
        tokens = torch.arange(
            self.batch * self.length, dtype=torch.int32, device=self.bounds.device
        )
        numbers = torch.searchsorted(self.bounds, tokens, right=True).view(self.batch, 1, -1)
        positions = tokens[: self.length]
        return (numbers[..., None] != numbers[..., None, :]) | (positions > positions[:, None])


@dataclasses.dataclass
class _Contents:
    documents: Documents
    dense: Tensor | None = None


class DocumentMask(Tensor):
    """The dense mask of some documents, which is built only if an op reads it.

    A model hands it on as any mask, and hooks and a fork's own code see its values.
    """

    contents: _Contents

    @staticmethod
    def __new__(cls: Any, contents: Documents | _Contents) -> "DocumentMask":
        shared = contents if isinstance(contents, _Contents) else _Contents(contents)
        bounds, _, batch, length = shared.documents
        mask = Tensor._make_wrapper_subclass(
            cls, (batch, 1, length, length), dtype=torch.bool, device=bounds.device
        )
        mask.contents = shared
        return mask  # type: ignore[return-value]

    def is_unedited(self) -> bool:
        return self.contents.dense is None or (not self.is_inference() and self._version == 0)

    def built(self) -> Tensor:
        if self.contents.dense is None:
            self.contents.dense = self.contents.documents.hidden()
        return self.contents.dense

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:  # as recomputation does to a layer's inputs
            return cls(args[0].contents)
        args, kwargs = map_aggregate(
            (args, kwargs or {}), lambda each: each.built() if isinstance(each, cls) else each
        )
        return op(*args, **kwargs)
