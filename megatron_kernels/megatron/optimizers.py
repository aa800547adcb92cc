"""An alias of stand_ins/optimizers.py under its released name, which pickled optimizers use."""

from megatron_kernels.megatron.stand_ins.optimizers import FusedAdam, FusedSGD

__all__ = ["FusedAdam", "FusedSGD"]
