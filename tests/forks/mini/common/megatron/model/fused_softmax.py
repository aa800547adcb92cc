import torch
from megatron.global_vars import get_args


class _Causal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        import scaled_upper_triang_masked_softmax_cuda as extension

        y = extension.forward(x.flatten(0, 1), scale).view(x.shape).clone()
        ctx.save_for_backward(y)
        ctx.finish = lambda dy, y: extension.backward(dy, y, scale)
        return y

    @staticmethod
    def backward(ctx, dy):
        return ctx.finish(dy, *ctx.saved_tensors), None


class FusedScaleMaskSoftmax(torch.nn.Module):
    def __init__(self, attn_mask_type, mask_func, scale):
        super().__init__()
        self.attn_mask_type, self.mask_func, self.scale = attn_mask_type, mask_func, scale
        self.scaled_masked_softmax_fusion = get_args().masked_softmax_fusion

    def forward(self, input, mask):
        fused = self.is_kernel_available(mask, *input.shape)
        return (self.forward_fused_softmax if fused else self.forward_torch_softmax)(input, mask)

    def is_kernel_available(self, mask, b, np, sq, sk):
        return self.scaled_masked_softmax_fusion and mask is None

    def forward_fused_softmax(self, input, mask):
        return _Causal.apply(input, torch.tensor(self.scale))

    @staticmethod
    def get_causal_mask(length):
        return torch.ones(length, length, dtype=torch.bool).triu(1)

    def forward_torch_softmax(self, input, mask):
        if mask is None:
            mask = self.get_causal_mask(input.shape[-1])
        return self.mask_func(input.float() * self.scale, mask).softmax(-1).to(input.dtype)
