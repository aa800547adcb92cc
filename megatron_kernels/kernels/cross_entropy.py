"""The kernels of cross_entropy.h and linear_cross_entropy.h."""

from typing import NamedTuple

import torch

from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer, UInt32


class Logits(NamedTuple):
    x: Matrix
    target: Pointer
    first_word: int
    vocabulary: int
    on_target: float
    on_each: float


class Extras(NamedTuple):
    z_loss: float
    cap: float
    inverse_cap: float


class Choices(NamedTuple):
    x: torch.dtype
    extended: bool


class ForwardParams(NamedTuple):
    logits: Logits
    loss: Pointer
    logsumexp: Pointer
    stats: Pointer
    extras: Extras
    merges: UInt32


class BackwardParams(NamedTuple):
    logits: Logits
    dloss: Pointer
    dlogsumexp: Pointer
    stats: Pointer
    dx: Pointer
    extras: Extras


class RedoChoices(NamedTuple):
    x: torch.dtype


class RedoParams(NamedTuple):
    needed: Pointer
    hidden: Logits
    weight: Matrix
    dloss: Pointer
    stats: Pointer
    dweight: Pointer
    tokens: int
    extras: Extras


FORWARD = Kernel(
    "cross_entropy_forward",
    "common/cross_entropy.h",
    "CrossEntropyForward<{x}, {schedule}, {extended}>",
    Choices,
    ForwardParams,
)
BACKWARD = Kernel(
    "cross_entropy_backward",
    "common/cross_entropy.h",
    "CrossEntropyBackward<{x}, {schedule}, {extended}>",
    Choices,
    BackwardParams,
)
REDO = Kernel(
    "redo_weight_gradient",
    "common/linear_cross_entropy.h",
    "RedoWeightGradient<{x}, {schedule}>",
    RedoChoices,
    RedoParams,
)
