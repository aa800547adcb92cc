import torch
import torch.nn.functional as F


def bias_gelu(bias, x):
    return F.gelu(x + bias, approximate="tanh")


def bias_gelu_back(dy, bias, x):
    return torch.ops.aten.gelu_backward(dy, x + bias, approximate="tanh")


class GeLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        ctx.save_for_backward(bias, x)
        return bias_gelu(bias, x)

    @staticmethod
    def backward(ctx, dy):
        dx = bias_gelu_back(dy, *ctx.saved_tensors)
        return dx, dx.sum((0, 1))


bias_gelu_impl = GeLUFunction.apply
