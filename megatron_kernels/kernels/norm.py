"""The kernels of norm.h."""

from typing import NamedTuple

import torch

from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer


class PlainSource(NamedTuple):
    x: Matrix


class PlainSink(NamedTuple):
    dx: Pointer


class Affine(NamedTuple):
    weight: Pointer
    bias: Pointer
    weight_offset: float
    inverse_cols: float


class ForwardChoices(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype
    y: torch.dtype
    rms: bool


class ForwardParams(NamedTuple):
    source: PlainSource
    affine: Affine
    y: Pointer
    mean: Pointer
    rstd: Pointer
    eps: float


FORWARD = Kernel(
    "norm_forward",
    "common/norm.h",
    "NormForward<PlainSource<{x}>, {parameters}, {y}, {schedule}, {rms}>",
    ForwardChoices,
    ForwardParams,
)


class BackwardChoices(NamedTuple):
    dx: torch.dtype
    saved: torch.dtype
    parameters: torch.dtype
    dy: torch.dtype
    rms: bool
    from_output: bool


class BackwardParams(NamedTuple):
    sink: PlainSink
    affine: Affine
    dy: Matrix
    saved: Matrix
    mean: Pointer
    rstd: Pointer


BACKWARD = Kernel(
    "norm_backward",
    "common/norm.h",
    "NormBackward<PlainSink<{dx}>, {saved}, {parameters}, {dy}, {schedule}, {rms}, {from_output}>",
    BackwardChoices,
    BackwardParams,
)
