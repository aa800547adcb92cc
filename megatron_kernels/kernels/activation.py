"""The kernels of activation.h."""

from typing import NamedTuple

import torch

from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer


class Input(NamedTuple):
    x: Matrix
    bias: Pointer
    starts: tuple[int, int]


class Choices(NamedTuple):
    function: str
    gated: bool
    x: torch.dtype
    parameters: torch.dtype


class ForwardParams(NamedTuple):
    in_: Input
    y: Pointer


class BackwardParams(NamedTuple):
    dy: Matrix
    in_: Input
    dx: Pointer


FORWARD = Kernel(
    "activation_forward",
    "common/activation.h",
    "ActivationForward<{function}, {gated}, {x}, {parameters}, {schedule}>",
    Choices,
    ForwardParams,
)
BACKWARD = Kernel(
    "activation_backward",
    "common/activation.h",
    "ActivationBackward<{function}, {gated}, {x}, {parameters}, {schedule}>",
    Choices,
    BackwardParams,
)
