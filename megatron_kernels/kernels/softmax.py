"""The kernels of softmax.h. All three take the same Params."""

import ctypes
from typing import Annotated, NamedTuple

import torch

from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.indexing import row_map_struct
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer

OPERANDS = 5  # of the map: the input, the mask and dy, then the output's row and the query


class Params(NamedTuple):
    map: Annotated[ctypes.Structure, row_map_struct(OPERANDS)]
    in_: Pointer
    mask: Pointer
    dy: Pointer
    out: Pointer
    stats: Pointer
    mask_step: int
    first_visible: int
    dropout: dropout.Params
    factor: Pointer
    scale: float


class ForwardChoices(NamedTuple):
    x: torch.dtype
    masked: bool
    dropout: bool


class BackwardChoices(NamedTuple):
    x: torch.dtype


class DropoutBackwardChoices(NamedTuple):
    x: torch.dtype
    masked: bool


FORWARD = Kernel(
    "softmax_forward",
    "common/softmax.h",
    "SoftmaxForward<{x}, {schedule}, {masked}, {dropout}>",
    ForwardChoices,
    Params,
)
BACKWARD = Kernel(
    "softmax_backward",
    "common/softmax.h",
    "SoftmaxBackward<{x}, {schedule}>",
    BackwardChoices,
    Params,
)
DROPOUT_BACKWARD = Kernel(
    "softmax_dropout_backward",
    "common/softmax.h",
    "SoftmaxDropoutBackward<{x}, {schedule}, {masked}>",
    DropoutBackwardChoices,
    Params,
)
