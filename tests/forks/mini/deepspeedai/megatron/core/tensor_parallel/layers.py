import torch
from megatron.global_vars import get_args


def custom_fwd(forward):
    return forward


class LinearWithGradAccumulationAndAsyncCommunication(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, fuses, overlaps, splits):
        ctx.save_for_backward(x, weight)
        ctx.use_bias = bias is not None
        return x @ weight.T + (bias if ctx.use_bias else 0)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dbias = dy.sum((0, 1)) if ctx.use_bias else None
        return dy @ weight, dy.flatten(0, 1).T @ x.flatten(0, 1), dbias, None, None, None


class ColumnParallelLinear(torch.nn.Linear):
    def __init__(self, inputs, outputs, skip_bias_add=False, bias=True):
        super().__init__(inputs, outputs, bias and get_args().add_bias_linear)
        self.skip_bias_add = skip_bias_add

    def forward(self, x):
        now, later = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        function = LinearWithGradAccumulationAndAsyncCommunication
        return function.apply(x, self.weight, now, False, False, False), later
