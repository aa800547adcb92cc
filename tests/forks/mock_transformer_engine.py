"""A layer spec whose attention passes for Transformer Engine's, which needs a GPU."""

import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from torch import nn


class DotProductAttention(nn.Module):
    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, query, key, value, *_, **__):
        heads = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        return F.scaled_dot_product_attention(*heads, is_causal=True).permute(2, 0, 1, 3).flatten(2)


layer_spec = get_gpt_layer_local_spec()
layer_spec.submodules.self_attention.submodules.core_attention = DotProductAttention
