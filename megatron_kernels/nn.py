"""torch.nn modules that wrap the fused softmax and norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kernels import torch_private
from megatron_kernels.ops.norm import layer_norm, rms_norm
from megatron_kernels.ops.softmax import scaled_masked_softmax

__all__ = ["FusedScaleMaskSoftmax", "LayerNorm", "RMSNorm"]


class FusedScaleMaskSoftmax(torch.nn.Module):
    """`scaled_masked_softmax`, with dropout in training mode only."""

    def __init__(self, scale: float = 1.0, *, causal: bool = False, dropout_p: float = 0.0) -> None:
        super().__init__()
        self.scale = scale
        self.causal = causal
        self.dropout_p = dropout_p

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        dropout_p = self.dropout_p if self.training else 0.0
        return scaled_masked_softmax(x, mask, self.scale, causal=self.causal, dropout_p=dropout_p)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, causal={self.causal}, dropout_p={self.dropout_p}"


class _NormOptions(torch_private.RestoresParameters):
    """What both norms add to torch's modules, whose arguments and state dicts they keep."""

    weight: Any
    sequence_parallel = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        *args: Any,
        zero_centered: bool = False,
        out_dtype: torch.dtype | None = None,
        memory_efficient: bool = False,
        sequence_parallel: bool = False,
        **kwargs: Any,
    ) -> None:
        self.zero_centered = zero_centered  # first, since torch's constructor resets the weight
        self.out_dtype = out_dtype
        self.memory_efficient = memory_efficient
        self.sequence_parallel = sequence_parallel
        super().__init__(normalized_shape, *args, **kwargs)

    def restore_parameters(self) -> None:
        """Marks each parameter with `sequence_parallel`, which torch drops on copying one.

        Megatron sums the gradients of marked parameters over tensor-parallel ranks.
        """
        for parameter in self.parameters(recurse=False):
            vars(parameter).setdefault("sequence_parallel", self.sequence_parallel)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self.restore_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.restore_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.zero_centered and self.weight is not None:
            torch.nn.init.zeros_(self.weight)

    def extra_repr(self) -> str:
        chosen = [f"{name}={value}" for name, value in self._options().items() if value]
        return ", ".join([super().extra_repr(), *chosen])

    def _options(self) -> dict[str, Any]:
        return {
            "zero_centered": self.zero_centered,
            "out_dtype": self.out_dtype,
            "memory_efficient": self.memory_efficient,
        }


class LayerNorm(_NormOptions, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the keyword options of `layer_norm` and `sequence_parallel`."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps, **self._options()
        )


class RMSNorm(_NormOptions, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the keyword options of `rms_norm` and `sequence_parallel`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, **self._options())
