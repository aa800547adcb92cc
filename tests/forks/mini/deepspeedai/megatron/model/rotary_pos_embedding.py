"""As in the fork, the embedding gives tables where its user expects angles."""

import torch

cos_cached = sin_cached = None


class RotaryEmbedding(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.inv_freq = 100 ** -torch.linspace(0, 1, features // 2)

    def forward(self, length):
        base = torch.outer(torch.arange(length), self.inv_freq).repeat(1, 2)[:, None, None]
        return [base.cos(), base.sin()]


def _rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def apply_rotary_pos_emb(t, freqs):
    global cos_cached, sin_cached
    if cos_cached is None or len(cos_cached) != len(t):
        freqs_ = freqs[: len(t)]
        cos_cached, sin_cached = freqs_.cos().to(t.dtype), freqs_.sin().to(t.dtype)
    x, rest = t.tensor_split([freqs.shape[-1]], -1)
    return torch.cat([x * cos_cached + _rotate_half(x) * sin_cached, rest], -1)
