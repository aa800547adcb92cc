from .cross_entropy import vocab_sequence_parallel_cross_entropy

__all__ = ["vocab_sequence_parallel_cross_entropy"]
