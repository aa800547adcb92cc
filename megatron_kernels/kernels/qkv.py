"""The kernels of qkv.h."""

import ctypes
from typing import Annotated, NamedTuple

import torch

from megatron_kernels.runtime.indexing import row_map_struct
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer


class Input(NamedTuple):
    x: Pointer
    cos: Pointer
    sin: Pointer
    weights: tuple[Pointer, Pointer]
    queries: int
    half: int
    weight_offset: float
    inverse_cols: float
    eps: float


class Choices(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype


class ForwardParams(NamedTuple):
    map: Annotated[ctypes.Structure, row_map_struct(2)]  # x and the tables
    in_: Input
    q: Pointer
    k: Pointer
    v: Pointer


class BackwardParams(NamedTuple):
    map: Annotated[ctypes.Structure, row_map_struct(5)]  # those, dq, dk and dv
    in_: Input
    dq: Pointer
    dk: Pointer
    dv: Pointer
    dq_head_stride: int
    dx: Pointer


_CHOSEN = "<{x}, {parameters}, {schedule}>"
FORWARD = Kernel(
    "split_qkv_forward", "common/qkv.h", f"SplitQkvForward{_CHOSEN}", Choices, ForwardParams
)
BACKWARD = Kernel(
    "split_qkv_backward", "common/qkv.h", f"SplitQkvBackward{_CHOSEN}", Choices, BackwardParams
)
