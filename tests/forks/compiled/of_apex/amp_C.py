"""apex's extension for optimizers, in plain torch."""

from multi_tensor import multi_tensor_adam, multi_tensor_l2norm, multi_tensor_scale

__all__ = ["multi_tensor_adam", "multi_tensor_l2norm", "multi_tensor_scale"]
multi_tensor_adam_capturable = multi_tensor_adam_capturable_master = None  # looked up, not called
