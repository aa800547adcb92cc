import torch
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction


class MixedFusedLayerNorm(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.eps, self.apply_layernorm_1p, self.mem_efficient_ln = 1e-5, True, True
        self.weight, self.bias = (torch.nn.Parameter(torch.zeros(size)) for _ in range(2))

    def forward(self, x):
        weight = 1 + self.weight
        return FusedLayerNormAffineFunction.apply(x, weight, self.bias, weight.shape, self.eps)
