from megatron.parallel import get_tensor_model_parallel_group  # noqa: F401


class _VocabParallelCrossEntropy:
    @staticmethod
    def apply(logits, target):
        return logits.logsumexp(-1) - logits.gather(-1, target[..., None])[..., 0]


def vocab_parallel_cross_entropy(vocab_parallel_logits, target):
    return _VocabParallelCrossEntropy.apply(vocab_parallel_logits, target)
