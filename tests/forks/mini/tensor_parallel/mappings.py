import torch
import torch.distributed as dist
from megatron.parallel import get_tensor_model_parallel_group


def _reduce(x):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=get_tensor_model_parallel_group())
    return total


class _CopyToModelParallelRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _reduce(gradient)


def copy_to_tensor_model_parallel_region(x):
    return _CopyToModelParallelRegion.apply(x)


def reduce_from_tensor_model_parallel_region(x):
    return x + (_reduce(x.detach()) - x.detach())
