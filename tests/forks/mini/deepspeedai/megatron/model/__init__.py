import sys

from .rmsnorm import RMSNorm

# The real one chooses by the device.
if "--no-mem-efficient-ln" in sys.argv:
    from torch.nn import LayerNorm
else:
    from .fused_layer_norm import MixedFusedLayerNorm as LayerNorm

__all__ = ["LayerNorm", "RMSNorm"]
