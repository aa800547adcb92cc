from megatron.parallel import (
    get_tensor_model_parallel_group,  # noqa: F401
    get_tensor_model_parallel_rank,
)

from .mappings import reduce_from_tensor_model_parallel_region as add_over_ranks


class _VocabParallelCrossEntropy:
    @staticmethod
    def apply(logits, target):
        own = target - logits.shape[-1] * get_tensor_model_parallel_rank()
        found = (own >= 0) & (own < logits.shape[-1])
        chosen = logits.gather(-1, (own * found)[..., None])[..., 0] * found
        return add_over_ranks(logits.exp().sum(-1)).log() - add_over_ranks(chosen)


def vocab_parallel_cross_entropy(vocab_parallel_logits, target):
    return _VocabParallelCrossEntropy.apply(vocab_parallel_logits, target)
