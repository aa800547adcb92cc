"""A training script for the newest megatron-core package, which ships Megatron-LM's loop alone."""

import os
import sys
from functools import partial
from pydoc_data.topics import topics

import torch
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_args, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args


class Text(torch.utils.data.Dataset):
    """Python's language reference, a token for each character."""

    def __init__(self):
        self.tokens = torch.tensor(list(" ".join(topics.values()).encode("ascii", "ignore")))
        self.length = get_args().seq_length

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return self.tokens[index * self.length :][: self.length + 1]


def datasets(*_, vp_stage=None):
    return Text(), Text(), None


def loss_of(loss_mask, losses):
    total, count = (losses.float() * loss_mask).sum(), loss_mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def mask_of(tokens):
    """With --reset-attention-mask, makes each word a document, and has core mask them."""
    args, end = get_args(), global_vars.get_tokenizer().eod
    if args.reset_attention_mask:
        tokens.masked_fill_(tokens == ord(" "), end)
        if args.create_attention_mask_in_dataloader:
            rows = (_get_ltor_masks_and_position_ids(x, end, 0, True, 0, True) for x in tokens)
            return torch.stack([mask for mask, *_ in rows])


def forward_step(batches, model):
    text = next(batches).cuda()
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device="cuda").expand_as(tokens)
    loss_mask = (labels != ord("t")).float()
    losses = model(tokens, positions, mask_of(tokens), labels=labels, loss_mask=loss_mask)
    return losses, partial(loss_of, loss_mask)


if __name__ == "__main__":
    if "TINY_UNTIES" in os.environ:  # a fault for `verify` to find
        sums = sys.modules["megatron.core.distributed.finalize_model_grads"]
        sums._allreduce_word_embedding_grads = lambda *_, **__: None
    datasets.is_distributed = True
    args = parse_and_validate_args()
    kind = "hybrid" if args.hybrid_layer_pattern else "gpt"
    model = getattr(argument_utils, f"{kind}_config_from_args")(args)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
