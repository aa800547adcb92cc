"""Floats that change from call to call under torch.compile.

torch bakes a custom op's floats into the graph, and compiles again for each new value. So an op
with floats has a twin, `<name>_dynamic`, that takes each as a tensor on the CPU and reads it when
it runs. A graph gets the twin only where torch treats one of the floats as a variable.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_kernels import torch_private

# A CUDA graph would repeat the values that it was captured with.
TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
# NumPy is optional, and torch has imported it if it is there.
_ARRAY_TYPES = (sys.modules["numpy"].ndarray,) if sys.modules.get("numpy") else ()


@dataclass
class Number:
    """A float held in a tensor, as a `_dynamic` op's checks and backward see it."""

    tensor: Tensor


def is_unknown(value: object) -> bool:
    """Returns whether a value is a number that cannot be looked at before the op runs."""
    if isinstance(value, (float, int)):
        return False
    # To torch.compile, a NumPy scalar is an array.
    return isinstance(value, Number) or (torch.compiler.is_compiling() and _is_array(value))


def may_change(value: object) -> bool:
    if isinstance(value, (float, int)):
        return torch_private.is_symbolic(value)
    return is_unknown(value)


def with_tensors(call: Any, fields: Sequence[str], float_fields: Sequence[str]) -> list[Any]:
    """Returns a call's arguments with a tensor for each float, for the `_dynamic` op.

    `fields` is `call._fields`, which torch 2.4 cannot trace.
    """
    pairs = zip(fields, call, strict=True)
    return [_as_tensor(value) if field in float_fields else value for field, value in pairs]


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Number):
        return value.tensor
    if _is_array(value):
        return torch.as_tensor(value, dtype=torch.float64, device="cpu")
    # Arithmetic is the one use of a float that torch does not bake in.
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def _is_array(value: object) -> bool:
    return isinstance(value, _ARRAY_TYPES)
