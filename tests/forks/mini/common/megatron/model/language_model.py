import torch
import torch.nn.functional as F
from megatron import parallel
from megatron.dialect import tensor_parallel_package
from megatron.global_vars import get_args

package = tensor_parallel_package()


def parallel_lm_logits(hidden, weight, parallel_output):
    return package.copy_to_tensor_model_parallel_region(hidden) @ weight.T


class Embedding(torch.nn.Module):
    """Each tensor-parallel rank has its share of the words."""

    def __init__(self):
        super().__init__()
        args = get_args()
        words = args.padded_vocab_size // args.tensor_model_parallel_size
        self.words = torch.nn.Parameter(torch.zeros(words, args.hidden_size))
        self.words.tensor_model_parallel = True

    @property
    def word_embeddings_weight(self):
        return self.words

    def forward(self, tokens):
        own = tokens - len(self.words) * parallel.get_tensor_model_parallel_rank()
        found = (own >= 0) & (own < len(self.words))
        x = F.embedding(own * found, self.words) * found[..., None]
        x = package.reduce_from_tensor_model_parallel_region(x)
        return x.float() if get_args().fp32_residual_connection else x


class EmbeddingPipe(Embedding):
    def forward(self, inputs):
        return super().forward(inputs[0].T)
