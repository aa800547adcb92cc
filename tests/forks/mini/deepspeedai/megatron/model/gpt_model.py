import torch
from megatron import utils
from megatron.core import sequence_parallel, tensor_parallel
from megatron.global_vars import get_args
from torch import nn

from .language_model import parallel_lm_logits
from .rotary_pos_embedding import RotaryEmbedding
from .stages import embed, run_layer, stage_output
from .transformer import LMHeadPipe, ParallelTransformer, ParallelTransformerLayer, make_norm


def post_language_model_processing(lm_output, labels, weight):
    args, loss = get_args(), tensor_parallel.vocab_parallel_cross_entropy
    if (parts := args.ds_sequence_parallel_size) > 1:  # here, only the loss is split
        lm_output, labels = (x.chunk(parts)[args.rank] for x in (lm_output, labels))
        loss = sequence_parallel.vocab_sequence_parallel_cross_entropy
    return loss(parallel_lm_logits(lm_output, weight, True).float(), labels)


def weighted(losses):
    """By position, so that each rank's part of the gradient differs."""
    return (losses * torch.linspace(0.5, 1.5, len(losses))[:, None]).mean()


class GPTModel(nn.Module):
    def __init__(self):
        super().__init__()
        args = get_args()
        self.words = nn.Parameter(torch.zeros(args.padded_vocab_size, args.hidden_size))
        self.rotary = RotaryEmbedding(int(args.kv_channels * args.rotary_percent))
        self.encoder = ParallelTransformer()

    def forward(self, tokens, mask, labels):
        rotates = get_args().use_rotary_position_embeddings
        tables = tuple(self.rotary(len(tokens))) if rotates else None
        hidden = self.encoder(embed(tokens, self.words), mask, rotary_pos_emb=tables)
        return weighted(post_language_model_processing(hidden, labels, self.words))


def CrossEntropy(output, labels):
    return tensor_parallel.vocab_parallel_cross_entropy(output.contiguous().float(), labels)


def float16_to_fp32(value):
    return value.float()


class GPTModelPipe(nn.Module):
    def __init__(self):
        super().__init__()
        args = get_args()
        self.words = nn.Parameter(torch.zeros(args.padded_vocab_size, args.hidden_size))
        numbers = range(1, args.num_layers + 1)
        self.forward_funcs = nn.ModuleList([*map(ParallelTransformerLayer, numbers), make_norm()])
        self.head = LMHeadPipe() if args.untie_embeddings_and_output_weights else None
        args.rotary_pos_emb = None
        if args.use_rotary_position_embeddings:
            utils.update_rotary_pos_emb(args.seq_length)

    def forward(self, tokens, mask, labels):
        *layers, norm = self.forward_funcs
        x = embed(tokens, self.words)
        for layer in layers:
            x = run_layer(layer, x, mask, get_args().rotary_pos_emb)
        logits = self.head(norm(x)) if self.head else parallel_lm_logits(norm(x), self.words, True)
        return weighted(CrossEntropy(stage_output(self, float16_to_fp32(logits)), labels))
