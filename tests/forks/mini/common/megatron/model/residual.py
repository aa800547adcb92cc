"""The parts of a layer that both dialects have."""

import torch
import torch.nn.functional as F
from megatron.enums import LayerType
from megatron.global_vars import get_args


def add_branch(x, bias, residual, prob, training):
    return residual + F.dropout(x if bias is None else x + bias, prob, training)


class Sums(torch.nn.Module):
    """A layer's residual sums, by the functions in the `names` of its module."""

    def __init__(self, names):
        super().__init__()
        args, self.names, self.layer_type = get_args(), names, LayerType.encoder
        self.bias_dropout_fusion, self.hidden_dropout = (
            args.bias_dropout_fusion,
            args.hidden_dropout,
        )
        self.apply_residual_connection_post_layernorm = (
            args.apply_residual_connection_post_layernorm
        )

    def add(self, branch, x, normed):
        residual = normed if self.apply_residual_connection_post_layernorm else x
        bias = None if branch[1] is None else branch[1].expand_as(residual)
        terms = branch[0], bias, residual, self.hidden_dropout
        if not self.bias_dropout_fusion:
            return self.names["bias_dropout_add"](*terms, self.training)
        phase = "train" if self.training else "inference"
        return self.names[f"bias_dropout_add_fused_{phase}"](*terms)


def weighted_values(probabilities, v):
    return torch.einsum("bhqk,kbhd->qbhd", probabilities, v).flatten(2)
