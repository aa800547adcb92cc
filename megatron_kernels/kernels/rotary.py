"""The kernels of rotary.h. Each serves both directions."""

import ctypes
from typing import Annotated, NamedTuple

import torch

from megatron_kernels.runtime.indexing import row_map_struct
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer

OPERANDS = 3  # of the map: x, cos and sin


class Heads(NamedTuple):
    map: Annotated[ctypes.Structure, row_map_struct(OPERANDS)]
    x: Pointer
    cos: Pointer
    sin: Pointer
    y: Pointer


class Choices(NamedTuple):
    x: torch.dtype
    tables: torch.dtype
    transposed: bool


class Params(NamedTuple):
    heads: Heads
    head_cols: int


class QkParams(NamedTuple):
    q: Heads
    k: Heads
    q_rows: int
    head_cols: int


ROTARY = Kernel(
    "rotary", "common/rotary.h", "Rotary<{x}, {tables}, {schedule}, {transposed}>", Choices, Params
)
ROTARY_QK = Kernel(
    "rotary_qk",
    "common/rotary.h",
    "RotaryQk<{x}, {tables}, {schedule}, {transposed}>",
    Choices,
    QkParams,
)
