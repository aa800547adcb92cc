import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.parallel import get_sequence_parallel_group  # noqa: F401


class _VocabSequenceParallelCrossEntropy:
    @staticmethod
    def apply(logits, target):
        own = F.cross_entropy(logits.permute(0, 2, 1), target, reduction="none")
        parts = [torch.empty(own.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own.detach())
        parts[dist.get_rank()] = own
        return torch.cat(parts)


def vocab_sequence_parallel_cross_entropy(vocab_parallel_logits, target):
    return _VocabSequenceParallelCrossEntropy.apply(vocab_parallel_logits, target)
