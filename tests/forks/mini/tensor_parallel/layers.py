import torch
from megatron.global_vars import get_args

from .mappings import copy_to_tensor_model_parallel_region, reduce_from_tensor_model_parallel_region


class LinearWithGradAccumulationAndAsyncCommunication(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x, weight, bias, fuses, overlaps, splits):
        ctx.save_for_backward(x, weight)
        ctx.use_bias = bias is not None
        ctx.async_grad_allreduce, ctx.sequence_parallel = overlaps, splits
        return x @ weight.T + (bias if ctx.use_bias else 0)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dbias = dy.sum((0, 1)) if ctx.use_bias else None
        return dy @ weight, dy.flatten(0, 1).T @ x.flatten(0, 1), dbias, None, None, None


def linear_with_grad_accumulation_and_async_allreduce(input, weight, bias, **options):
    function = LinearWithGradAccumulationAndAsyncCommunication
    return function.apply(input, weight, bias, False, False, False)


class _Linear(torch.nn.Module):
    gather_output = gradient_accumulation_fusion = sequence_parallel = False
    input_is_parallel, is_expert_without_slicing = True, False

    def __init__(self, inputs, outputs, skip_bias_add=False, bias=True):
        super().__init__()
        shape, by_columns = [outputs, inputs], isinstance(self, ColumnParallelLinear)
        shape[0 if by_columns else 1] //= get_args().tensor_model_parallel_size
        drawn = torch.nn.Linear(*shape[::-1], bias and getattr(get_args(), "add_bias_linear", True))
        self.weight, self.bias, self.skip_bias_add = drawn.weight, drawn.bias, skip_bias_add
        self.weight.tensor_model_parallel = True
        if by_columns and self.bias is not None:
            self.bias.tensor_model_parallel = True


class ColumnParallelLinear(_Linear):
    def forward(self, x):
        now, later = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        x = copy_to_tensor_model_parallel_region(x)
        return linear_with_grad_accumulation_and_async_allreduce(x, self.weight, now), later


class RowParallelLinear(_Linear):
    def forward(self, x):
        part = linear_with_grad_accumulation_and_async_allreduce(x, self.weight, None)
        whole = reduce_from_tensor_model_parallel_region(part)
        if self.skip_bias_add or self.bias is None:
            return whole, self.bias
        return whole + self.bias, None
