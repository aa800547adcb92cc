from megatron.parallel import get_cuda_rng_tracker

from .cross_entropy import vocab_parallel_cross_entropy
from .layers import ColumnParallelLinear as Linear

__all__ = ["Linear", "get_cuda_rng_tracker", "vocab_parallel_cross_entropy"]
