"""The kernels of permute.h."""

from typing import NamedTuple

import torch

from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer

HEADER = 2  # entries of a token's list before its rows


class Places(NamedTuple):
    lists: Pointer
    experts: int
    rows: int


class NoChoices(NamedTuple):
    pass


class Choices(NamedTuple):
    x: torch.dtype


class ListParams(NamedTuple):
    routed: Pointer
    ends: Pointer
    lists: Pointer
    sources: Pointer
    experts: int
    rows: int


class SpreadParams(NamedTuple):
    places: Places
    tokens: Matrix
    rows: Pointer


class CollectParams(NamedTuple):
    places: Places
    rows: Matrix
    probs: Pointer
    tokens: Pointer


class CollectBackwardParams(NamedTuple):
    places: Places
    dtokens: Matrix
    rows: Matrix
    probs: Pointer
    drows: Pointer
    dprobs: Pointer


_FILE = "common/permute.h"
LIST = Kernel("list_places", _FILE, "ListPlaces<{schedule}>", NoChoices, ListParams)
SPREAD = Kernel("spread_tokens", _FILE, "SpreadTokens<{x}, {schedule}>", Choices, SpreadParams)
COLLECT = Kernel("collect_tokens", _FILE, "CollectTokens<{x}, {schedule}>", Choices, CollectParams)
COLLECT_BACKWARD = Kernel(
    "collect_tokens_backward",
    _FILE,
    "CollectTokensBackward<{x}, {schedule}>",
    Choices,
    CollectBackwardParams,
)
