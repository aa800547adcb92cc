"""The parts of a layer that both dialects have."""

import torch
import torch.nn.functional as F


def add_branch(x, bias, residual, prob, training):
    return residual + F.dropout(x if bias is None else x + bias, prob, training)


def expanded(bias, like):
    return None if bias is None else bias.expand_as(like)


def weighted_values(probabilities, v):
    return torch.einsum("bhqk,kbhd->qbhd", probabilities, v).flatten(2)
