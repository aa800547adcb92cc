# ruff: noqa: F401
from megatron.parallel import (
    get_cuda_rng_tracker,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
)

from .cross_entropy import vocab_parallel_cross_entropy
from .layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    linear_with_grad_accumulation_and_async_allreduce,
)
from .mappings import copy_to_tensor_model_parallel_region, reduce_from_tensor_model_parallel_region
