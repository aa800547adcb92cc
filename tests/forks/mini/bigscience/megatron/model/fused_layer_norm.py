import fused_mix_prec_layer_norm_cuda as extension
import torch


class FusedLayerNormAffineFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        y, *statistics = extension.forward_affine(x, weight.shape, weight, bias, 1e-5)
        ctx.save_for_backward(x, weight, bias, *statistics)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, bias, *statistics = ctx.saved_tensors
        return (*extension.backward_affine(dy, *statistics, x, weight.shape, weight, bias, 1e-5),)


class MixedFusedLayerNorm(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.eps = 1e-5
        self.weight, self.bias = (torch.nn.Parameter(torch.full((size,), v)) for v in (1.0, 0.0))

    def forward(self, x):
        return FusedLayerNormAffineFunction.apply(x, self.weight, self.bias)
