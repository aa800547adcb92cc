from functools import partial

from deepspeed.pipe import PipelineModule
from megatron import parallel as mpu
from megatron import utils
from megatron.core import sequence_parallel, tensor_parallel
from megatron.global_vars import get_args
from torch import nn

from .language_model import Embedding, EmbeddingPipe, parallel_lm_logits
from .module import float16_to_fp32
from .rotary_pos_embedding import RotaryEmbedding
from .transformer import LMHeadPipe, ParallelTransformer, ParallelTransformerLayerPipe, make_norm


def post_language_model_processing(lm_output, labels, weight, parallel_output, in_fp16):
    loss = tensor_parallel.vocab_parallel_cross_entropy
    if mpu.get_sequence_parallel_world_size() > 1:
        loss = sequence_parallel.vocab_sequence_parallel_cross_entropy
    logits = parallel_lm_logits(lm_output, weight, True)
    return loss(logits.float(), labels.T.contiguous()).T.contiguous()


class GPTModel(nn.Module):
    def __init__(self):
        super().__init__()
        args = get_args()
        self.embedding, self.encoder = Embedding(), ParallelTransformer()
        self.rotary = RotaryEmbedding(int(args.kv_channels * args.rotary_percent))

    def forward(self, tokens, mask, labels):
        args = get_args()
        tables = tuple(self.rotary(len(tokens.T))) if args.use_rotary_position_embeddings else None
        hidden = self.encoder(self.embedding(tokens.T), mask, rotary_pos_emb=tables)
        if (parts := args.ds_sequence_parallel_size) > 1:  # here, only the loss is split
            hidden, labels = hidden.chunk(parts)[args.rank], labels.chunk(parts, 1)[args.rank]
        return post_language_model_processing(hidden, labels, self.embedding.words, True, False)


def CrossEntropy(output, labels):
    losses = tensor_parallel.vocab_parallel_cross_entropy(output.float(), labels[0].T.contiguous())
    return (losses.T * labels[1]).sum() / labels[1].sum()


class GPTModelPipe(PipelineModule):
    def __init__(self):
        args, embedding = get_args(), EmbeddingPipe()

        def _logits_helper(embedding, lm_output):
            return parallel_lm_logits(lm_output, embedding.word_embeddings_weight, True)

        layers = map(ParallelTransformerLayerPipe, range(1, args.num_layers + 1))
        steps = [lambda inputs: inputs, embedding, *layers, make_norm()]
        untied = args.untie_embeddings_and_output_weights
        steps += [LMHeadPipe() if untied else partial(_logits_helper, embedding), float16_to_fp32]
        super().__init__(steps, self.loss_func, args.checkpoint_activations)
        args.rotary_pos_emb = None
        if args.use_rotary_position_embeddings:
            utils.update_rotary_pos_emb(args.seq_length)

    def loss_func(self, output, labels):
        return CrossEntropy(output, labels)
