"""torch's matrix products, into memory of ours. Autocast leaves a product with `out` alone."""

import functools

import torch
from torch import Tensor

from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.arguments import working_dtype


def multiply(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """Writes `a @ b + bias` to `out`, computed in the dtype of `a` and `b`."""
    if prebuild.state.recording is not None:
        return
    product = out if out.dtype == a.dtype else a.new_empty(out.shape)
    if bias is None:
        torch.mm(a, b, out=product)
    else:
        torch.addmm(bias.to(a.dtype), a, b, out=product)
    if product is not out:
        out.copy_(product)


def add_product(
    total: Tensor, a: Tensor, b: Tensor, *, overwrites: bool = False, scratch: Tensor | None = None
) -> None:
    """Adds `a @ b` to a total in fp32 or wider, or with `overwrites` starts the total with it."""
    if prebuild.state.recording is not None:
        return
    beta = 0 if overwrites else 1
    if a.dtype == total.dtype:
        torch.addmm(total, a, b, beta=beta, out=total)
    elif multiplies_into_fp32(a.device, a.dtype):
        torch.addmm(total, a, b, beta=beta, out_dtype=torch.float32, out=total)
    elif overwrites:
        multiply(a, b, total)
    else:
        total += torch.mm(a, b, out=a.new_empty(total.shape) if scratch is None else scratch)


class ProductSum:
    """Adds products in fp32 or wider. `finish` rounds their total into `out`."""

    def __init__(self, out: Tensor) -> None:
        self._out = out
        wide = working_dtype(out.dtype)
        self._total = out.zero_() if out.dtype == wide else torch.zeros_like(out, dtype=wide)

    def add(self, a: Tensor, b: Tensor) -> None:
        add_product(self._total, a, b, scratch=self._out)

    def finish(self) -> None:
        self._out.copy_(self._total)


@functools.cache
def multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch can add a 16-bit product to fp32 without rounding it first.

    That depends on its version and on the vendor's library, and only a trial tells.
    """
    ones = torch.ones(16, 16, dtype=dtype, device=device)
    total = torch.full_like(ones, 2**20, dtype=torch.float32)
    try:
        torch.addmm(total, ones, ones, out_dtype=torch.float32, out=total)
    except torch.cuda.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return bool((total == 2**20 + 16).all())
