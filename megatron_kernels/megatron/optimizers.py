"""The released name of stand_ins/optimizers.py, which a pickled optimizer refers to."""

from megatron_kernels.megatron.stand_ins.optimizers import FusedAdam, FusedSGD

__all__ = ["FusedAdam", "FusedSGD"]
