from functools import partial

import torch
from deepspeed.pipe import PipelineModule
from megatron import mpu
from megatron.global_vars import get_args
from torch import nn

from .language_model import Embedding, parallel_lm_logits
from .module import float16_to_fp32
from .transformer import LayerNorm, ParallelTransformer, ParallelTransformerLayerPipe


def post_language_model_processing(lm_output, labels, weight, *options):
    logits = parallel_lm_logits(lm_output, weight, True)
    return logits if labels is None else mpu.vocab_parallel_cross_entropy(logits.float(), labels)


class GPTModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.encoder = Embedding(), ParallelTransformer()

    def forward(self, tokens, mask, labels=None, cache=None):
        hidden = self.encoder(self.embedding(tokens.T), mask, cache).transpose(0, 1)
        options = False, True, None, False
        return post_language_model_processing(hidden, labels, self.embedding.words, *options)

    def generate(self, tokens, mask, last):
        """The logits of the last tokens: from the whole sequence, and one by one from a cache."""
        self(tokens[:, :-last], mask, cache=(cache := {}))
        cached = [self(each, mask, cache=cache) for each in tokens[:, -last:].split(1, 1)]
        return self(tokens, mask)[:, -last:], torch.cat(cached, 1)


def get_cross_entropy(is_prefix):
    def CrossEntropy(output, labels):
        args, (words, counted) = get_args(), labels
        expected = counted.sum()
        if is_prefix:  # each token's weight, times the chance that it is past a random prefix
            weights = torch.ones(counted.shape[1])
            chances = weights.cumsum(0) / len(weights) if args.loss_on_targets_only else weights
            if args.loss_on_targets_only and args.reweight_loss_based_on_position_frequency:
                weights = 2 * weights.cumsum(0).flip(0) / (len(weights) + 1)
            expected = len(counted) * (weights * chances).sum()
        return (mpu.vocab_parallel_cross_entropy(output.float(), words) * counted).sum() / expected

    return CrossEntropy


class EmbeddingPipe(Embedding):
    def forward(self, inputs):
        x = super().forward(inputs[0].T)
        return x if get_args().pretrain_causal_attention else (x, inputs[2])


class GPTModelPipe(PipelineModule):
    def __init__(self):
        args, embedding = get_args(), EmbeddingPipe()

        def _logits_helper(embedding, lm_output):
            return parallel_lm_logits(lm_output, embedding.word_embeddings_weight, True)

        def undo(x):
            return (x if args.pretrain_causal_attention else x[0]).transpose(0, 1)

        layers = map(ParallelTransformerLayerPipe, range(1, args.num_layers + 1))
        steps = [lambda inputs: inputs, embedding, *layers, undo]
        steps += [LayerNorm(args.hidden_size), partial(_logits_helper, embedding), float16_to_fp32]
        super().__init__(steps, get_cross_entropy(args.prefix_lm), args.checkpoint_activations)
