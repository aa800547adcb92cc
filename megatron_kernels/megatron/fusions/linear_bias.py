"""A linear layer's bias inside its matrix product. deepspeedai's adds it in a pass of its own."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions.fusion import Fusion
from megatron_kernels.megatron.patching import Edit

_FUNCTION = "LinearWithGradAccumulationAndAsyncCommunication"


def _product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # F.linear gives a view, which autograd would forbid the caller to write to.
    return F.linear(x, weight, bias).detach()


def _plan(layers: ModuleType) -> list[Edit]:
    patching.expect_known(layers, _FUNCTION)  # its backward too, which reads what we leave in ctx
    function = getattr(layers, _FUNCTION)
    original: Callable[..., Tensor] = function.forward

    @layers.custom_fwd
    def with_bias(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, fuses: bool, overlaps: bool, split: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.use_bias, ctx.gradient_accumulation_fusion = True, fuses
        ctx.async_grad_allreduce, ctx.sequence_parallel = overlaps, split
        if split:
            group, part = layers.get_tensor_model_parallel_group(), x
            shape = [dist.get_world_size(group) * len(part), *part.shape[1:]]
            x = layers.get_global_memory_buffer().get_tensor(shape, part.dtype, "mpu")
            dist.all_gather_into_tensor(x, part, group=group)
        return _product(x, weight, bias)

    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *flags: bool) -> Tensor:
        fusable = bias is not None and bias.dtype == x.dtype
        return (with_bias if fusable else original)(ctx, x, weight, bias, *flags)

    return [Edit(function, "forward", staticmethod(forward))]


LINEAR_BIAS = Fusion(
    "linear-bias",
    {"megatron.core.tensor_parallel.layers": _plan},
    # BigScience's, which lacks the option, does this already.
    wanted=lambda run: run.option("add_bias_linear"),
    obstacle=lambda run: run.fpdt,
)
