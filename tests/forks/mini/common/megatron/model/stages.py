"""The parts of a model that both dialects have."""

import torch.nn.functional as F
from megatron.global_vars import get_args
from torch.utils.checkpoint import checkpoint


def embed(tokens, words):
    x = F.embedding(tokens, words)
    return x.float() if get_args().fp32_residual_connection else x


def run_layer(layer, *inputs):
    if get_args().checkpoint_activations and layer.training:
        return checkpoint(layer, *inputs, use_reentrant=True)
    return layer(*inputs)


def stage_output(model, value):
    """As DeepSpeed does, this clears the gradients and scales when the output's gradient comes."""

    def prologue(gradient):
        model.zero_grad()
        return gradient / 2

    if getattr(value, "grad_fn", None):
        value.register_hook(prologue)
    return value
