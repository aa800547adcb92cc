import torch


class RMSNorm(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.eps, self.weight = 1e-6, torch.nn.Parameter(torch.ones(size))

    def _norm(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt()

    def forward(self, x):
        output = self._norm(x.float()).to(self.weight.dtype)
        return output * self.weight
