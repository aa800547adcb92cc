"""Prints how far deepspeedai's logits with a KV cache are from those of the whole sequence.

It is copied into the fork. The fork's own generating script no longer fits its model, and its
server listens on every interface, so this uses the server's cache without the server.
"""

import torch
from megatron import get_args, initialize_megatron
from megatron.arguments import core_transformer_config_from_args
from megatron.checkpointing import load_checkpoint
from megatron.model import GPTModel
from megatron.text_generation.forward_step import ForwardStep
from megatron.training import get_model
from megatron.utils import get_ltor_masks_and_position_ids


def provide(**stage):
    config = core_transformer_config_from_args(get_args())
    return GPTModel(config, num_tokentypes=0, parallel_output=False, **stage)


def add_arguments(parser):
    parser.add_argument("--out-seq-length", type=int, default=12)  # as the fork's own tools have
    return parser


initialize_megatron(add_arguments, args_defaults={"no_load_rng": True, "no_load_optim": True})
(model,) = models = get_model(provide, wrap_with_ddp=False)
assert load_checkpoint(models, None, None) > 0
device, length, prompt = next(model.parameters()).device, get_args().seq_length, 7
tokens = torch.randint(127, (2, length), device=device)
mask, _, positions = get_ltor_masks_and_position_ids(tokens, 127, False, False, False)
step = ForwardStep(model, len(tokens), length)
with torch.no_grad():
    whole = model(tokens, positions, mask)[0]
    spans = [(0, prompt), *((i, i + 1) for i in range(prompt, get_args().out_seq_length))]
    parts = [step(tokens[:, a:b], positions[:, a:b], mask[..., a:b, :b])[0] for a, b in spans]
cached = torch.cat(parts, dim=1)
print("largest difference:", float((cached - whole[:, : cached.shape[1]]).abs().max()))
