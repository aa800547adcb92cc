"""Sums that megatron-core takes in the wrong dtype, or over the wrong ranks."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron.core import attention
from megatron_kernels.megatron.patching import Function, Patch, Plan, contains

_RESIDUAL, _MODEL = "fp32-residual", "megatron.core.models.common.language_module.language_module"


def _add(theirs: Function, x_with_bias: Any, residual: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if residual.dtype == torch.float32:
        x_with_bias = tuple(None if x is None else x.float() for x in x_with_bias)
    return theirs(x_with_bias, residual, *args, **kwargs)


def _plan_residual(plan: Plan, module: ModuleType) -> None:
    """Keeps --fp32-residual-connection past the first layer. Core 0.16 rounds it there."""
    if contains(module._bias_dropout_add_func, "residual.to(x.dtype)"):
        plan.wrap(module, "_bias_dropout_add_func", _add)


def _plan_pipeline(plan: Plan, module: ModuleType) -> None:
    """Sends an fp32 residual between pipeline stages in fp32, as newer cores do."""

    def complete(theirs: Function, config: Any) -> None:
        theirs(config)
        if config.fp32_residual_connection and config.pipeline_dtype:
            config.pipeline_dtype = torch.float32

    if not contains(module.TransformerConfig.__post_init__, "self.pipeline_dtype = torch.float"):
        plan.wrap(module.TransformerConfig, "__post_init__", complete)


def _loss(theirs: Any, self: Any, labels: Tensor, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Gives the loss this rank's share of gathered logits, since it sums over the ranks."""
    layer = self._modules.get("output_layer")
    share = getattr(layer, "output_size_per_partition", None)
    if share and isinstance(logits, Tensor) and share < layer.output_size == logits.shape[-1]:
        logits = logits.narrow(-1, layer.tp_group.rank() * share, share).contiguous()
    return theirs(self, labels, logits, *args, **kwargs)


def _mark_offsets(theirs: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Marks learned softmax offsets as split. The gradient norm would count only one rank's."""
    theirs(self, *args, **kwargs)
    if (offsets := self._parameters.get("softmax_offset")) is not None:
        vars(offsets).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)


PATCHES = (
    Patch(_RESIDUAL, "megatron.core.fusions.fused_bias_dropout", _plan_residual),
    Patch(_RESIDUAL, "megatron.core.transformer.transformer_config", _plan_pipeline),
    Patch.wrapping("rank-sums", _MODEL, "LanguageModule.compute_language_model_loss", _loss),
    Patch.wrapping("rank-sums", attention.MODULE, "DotProductAttention.__init__", _mark_offsets),
)
