import torch
from megatron.parallel import get_cuda_rng_tracker

from .cross_entropy import vocab_parallel_cross_entropy

__all__ = ["Linear", "get_cuda_rng_tracker", "vocab_parallel_cross_entropy"]


class Linear(torch.nn.Linear):
    skip_bias_add = True

    def forward(self, x):
        return (x @ self.weight.T, self.bias) if self.skip_bias_add else (super().forward(x), None)
