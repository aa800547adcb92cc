"""The kernels of weighted_gate.h."""

from typing import NamedTuple

import torch

from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer


class Input(NamedTuple):
    x: Matrix
    probs: Pointer
    starts: tuple[int, int]


class Choices(NamedTuple):
    function: str
    x: torch.dtype


class ForwardParams(NamedTuple):
    in_: Input
    y: Pointer


class BackwardParams(NamedTuple):
    dy: Matrix
    in_: Input
    dx: Pointer
    dprobs: Pointer


_HEADER = "common/weighted_gate.h"
_CHOSEN = "<{function}, {x}, {schedule}>"
FORWARD = Kernel(
    "weighted_gate_forward", _HEADER, f"WeightedGateForward{_CHOSEN}", Choices, ForwardParams
)
BACKWARD = Kernel(
    "weighted_gate_backward", _HEADER, f"WeightedGateBackward{_CHOSEN}", Choices, BackwardParams
)
