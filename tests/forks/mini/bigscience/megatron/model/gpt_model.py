import torch
from megatron import mpu
from megatron.global_vars import get_args
from torch import nn

from .language_model import parallel_lm_logits
from .stages import embed, run_layer, stage_output
from .transformer import LayerNorm, ParallelTransformer, ParallelTransformerLayer


def post_language_model_processing(lm_output, labels, weight):
    logits = parallel_lm_logits(lm_output, weight, True)
    return logits if labels is None else mpu.vocab_parallel_cross_entropy(logits.float(), labels)


class GPTModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Parameter(torch.zeros(get_args().padded_vocab_size, get_args().hidden_size))
        self.encoder = ParallelTransformer()

    def forward(self, tokens, mask, labels=None, **cache):
        hidden = self.encoder(embed(tokens, self.words), mask, **cache)
        result = post_language_model_processing(hidden, labels, self.words)
        return result if labels is None else result.mean()

    def generate(self, tokens, mask, last):
        """The logits of the last tokens: from the whole sequence, and one by one from a cache."""
        self(tokens[:-last], mask, caches=True)
        cached = [self(t[None], mask, caches=True, continues=True) for t in tokens[-last:]]
        return self(tokens, mask)[-last:], torch.cat(cached)


def get_cross_entropy():
    return lambda output, labels: mpu.vocab_parallel_cross_entropy(
        output.contiguous().float(), labels
    )


def float16_to_fp32(value):
    return value.float()


class GPTModelPipe(nn.Module):
    def __init__(self):
        super().__init__()
        args = get_args()
        self.words = nn.Parameter(torch.zeros(args.padded_vocab_size, args.hidden_size))
        layers = map(ParallelTransformerLayer, range(1, args.num_layers + 1))
        self.forward_funcs = nn.ModuleList([*layers, LayerNorm(args.hidden_size)])

    def forward(self, tokens, mask, labels):
        *layers, norm = self.forward_funcs
        x = embed(tokens, self.words)
        for layer in layers:
            x = run_layer(layer, x, mask if get_args().prefix_lm else None)
        logits = parallel_lm_logits(norm(x), self.words, True)
        return get_cross_entropy()(stage_output(self, float16_to_fp32(logits)), labels).mean()
