"""The kernels of dropout_add.h, alone and fused with those of norm.h."""

from typing import NamedTuple

import torch

from megatron_kernels.kernels.norm import Affine
from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.indexing import Matrix
from megatron_kernels.runtime.kernel import Kernel
from megatron_kernels.runtime.structs import Pointer


class Source(NamedTuple):
    x: Matrix
    bias: Pointer
    residual: Matrix
    total: Pointer
    dropout: dropout.Params


class Sink(NamedTuple):
    dtotal: Matrix
    dresidual: Pointer
    dx: Pointer
    dropout: dropout.Params


class Choices(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype
    total: torch.dtype


class ForwardParams(NamedTuple):
    source: Source


class BackwardParams(NamedTuple):
    sink: Sink


FORWARD = Kernel(
    "dropout_add_forward",
    "common/dropout_add.h",
    "DropoutAddForward<{x}, {parameters}, {total}, {schedule}>",
    Choices,
    ForwardParams,
)
BACKWARD = Kernel(
    "dropout_add_backward",
    "common/dropout_add.h",
    "DropoutAddBackward<{x}, {parameters}, {total}, {schedule}>",
    Choices,
    BackwardParams,
)


class NormChoices(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype
    total: torch.dtype
    y: torch.dtype
    rms: bool


class NormBackwardChoices(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype
    total: torch.dtype
    y: torch.dtype
    rms: bool
    from_output: bool


class NormForwardParams(NamedTuple):
    source: Source
    affine: Affine
    y: Pointer
    mean: Pointer
    rstd: Pointer
    eps: float


class NormBackwardParams(NamedTuple):
    sink: Sink
    affine: Affine
    dy: Matrix
    saved: Matrix
    mean: Pointer
    rstd: Pointer


NORM_FORWARD = Kernel(
    "dropout_add_norm_forward",
    "common/dropout_add.h",
    "NormForward<DropoutAddSource<{x}, {parameters}, {total}>, "
    "{parameters}, {y}, {schedule}, {rms}>",
    NormChoices,
    NormForwardParams,
)
NORM_BACKWARD = Kernel(
    "dropout_add_norm_backward",
    "common/dropout_add.h",
    "NormBackward<DropoutAddSink<{x}, {total}>, "
    "std::conditional_t<{from_output}, {y}, {total}>, "
    "{parameters}, {y}, {schedule}, {rms}, {from_output}>",
    NormBackwardChoices,
    NormBackwardParams,
)
