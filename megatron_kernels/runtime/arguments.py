"""Checks and conversions that several ops share. Errors name the argument and what is accepted."""

import functools
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_kernels.runtime import traced

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP32_MAX = 3.4028234663852886e38


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor, but must be a dense one; pad it first")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOATS:
        raise TypeError(f"{name} is {dtype}, but must be bfloat16, float16, float32 or float64")


def check_rows(name: str, tensor: Tensor, axes: int = 1) -> None:
    """Checks that a tensor is floating-point, and has at least `axes` axes."""
    check_dtype(name, tensor.dtype)
    if tensor.dim() < axes:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs {axes} or more axes")


def check_like(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None = None
) -> None:
    """Checks that a tensor, unless None, has this shape and this dtype (by default any float)."""
    if tensor is None:
        return
    if dtype is None:
        check_dtype(name, tensor.dtype)
    elif tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but must broadcast to {list(shape)}"
        )


def check_range(name: str, value: float, low: float, high: float = FP32_MAX) -> None:
    if traced.is_unknown(value):
        return  # the op checks it when it runs
    if not isinstance(value, (float, int, numbers.Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}, but must be from {low:g} to {high:g}")


def check_constant(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which this op does not give; detach it")


def check_storage(name: str, tensor: Tensor) -> None:
    """Raises ValueError if a tensor's memory has been freed.

    Such a tensor keeps its shape, and a kernel would take its null address for None.
    """
    if tensor.numel() and tensor.untyped_storage().nbytes() == 0:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but its storage has been freed, as FSDP does "
            "to a parameter outside its module's forward and backward. Gather it first"
        )


def converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts an argument to `dtype`, first checking its storage, since no op has done so yet."""
    if tensor.dtype == dtype:
        return tensor
    if not torch.compiler.is_compiling() and tensor.layout is torch.strided:
        check_storage(name, tensor)
    return tensor.to(dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which ops compute on a tensor of this dtype: fp64 or fp32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def in_working_dtype(name: str, tensor: Tensor, beside: torch.dtype) -> Tensor:
    """Returns a small tensor in the working dtype, so that one kernel serves each of its own."""
    check_tensor(name, tensor)
    check_dtype(name, tensor.dtype)
    return converted(name, tensor, working_dtype(beside))


def parameter_dtype(default: torch.dtype, *parameters: Tensor | None) -> torch.dtype:
    for parameter in parameters:
        if parameter is not None:
            return parameter.dtype
    return default


def in_one_dtype(**parameters: Tensor | None) -> list[Tensor | None]:
    """Returns the parameters in their widest dtype, since a kernel takes them all in one.

    They are small, and widening is exact.
    """
    given = {name: p for name, p in parameters.items() if isinstance(p, Tensor)}
    dtypes = {p.dtype for p in given.values()}
    if len(dtypes) > 1 and all(dtype in _FLOATS for dtype in dtypes):  # or the op will object
        widest = functools.reduce(torch.promote_types, dtypes)
        for name, parameter in given.items():
            parameters[name] = converted(name, parameter, widest)
    return list(parameters.values())


def empty_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def gradient_for(parameter: Tensor | None, beside: Tensor) -> Tensor:
    """Allocates a parameter's gradient, or an empty tensor for None, which an op cannot return."""
    return beside.new_empty(0) if parameter is None else empty_like(parameter)
