"""What a workload is, and the maker of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Inputs = dict[str, Tensor]
Drop = Callable[[Tensor], Tensor]


class Dtypes(NamedTuple):
    x: torch.dtype
    parameters: torch.dtype
    other: torch.dtype  # of a norm's output, or of a residual

    @classmethod
    def all(cls, dtype: torch.dtype) -> "Dtypes":
        return cls(dtype, dtype, dtype)


@dataclass
class Maker:
    """Makes seeded random inputs, without touching torch's own generators."""

    shape: tuple[int, ...]
    dtypes: Dtypes
    device: torch.device
    seed: int = 0

    def __post_init__(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(self.seed)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def x(self, spread: float = 1.0, parts: int = 1, dtype: torch.dtype | None = None) -> Tensor:
        shape = (*self.shape[:-1], parts * self.shape[-1])
        return self.normal(shape, dtype or self.dtypes.x).mul_(spread).add_(0.5).requires_grad_()

    def parameter(self, centre: float, parts: int = 1) -> Tensor:
        values = self.uniform(parts * self.shape[-1]) - 0.5 + centre
        return values.to(self.dtypes.parameters).requires_grad_()

    def mask(self) -> Tensor:
        """Returns a random attention mask that all heads share, as Megatron's is."""
        return self.uniform(self.shape[0], 1, *self.shape[2:]) < 0.25


@dataclass(frozen=True)
class Workload:
    name: str
    op: str  # what --ops calls it
    inputs: Callable[[Maker], Inputs]  # Maker's shape has four axes
    fused: Callable[..., Any]  # takes the dtypes, then the inputs by name
    eager: Callable[..., Any]  # in plain torch; takes a dropout function, then the inputs
    passes: tuple[float, float]  # the least traffic each way, in tensors of Maker's shape
    mixes: str = ""  # which fields of Dtypes, other than x, it has a use for
    causal: bool = False
    drops: bool = False
    least_width: int = 1
    model_width: int = 2048  # at which the quick test meets the kernels of a real model
    like: str = ""  # a workload whose kernels differ from these only in an element's arithmetic
