import torch


class RotaryEmbedding(torch.nn.Module):
    def __init__(self, features, precision):
        super().__init__()
        self.precision = precision
        self.register_buffer("inv_freq", 100 ** -torch.linspace(0, 1, features // 2))

    def forward(self, x, seq_len):
        positions = torch.arange(seq_len).to(self.inv_freq.dtype)
        angles = torch.outer(positions, self.inv_freq).repeat(1, 2)[:, None].float()
        return angles.cos().to(self.precision), angles.sin().to(self.precision)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def apply_rotary_pos_emb_torch(q, k, cos, sin, offset=0):
    cos, sin = cos[offset:][: len(q)], sin[offset:][: len(q)]
    return tuple(x * cos + rotate_half(x) * sin for x in (q, k))


apply_rotary_pos_emb = apply_rotary_pos_emb_torch
