"""The linear layers: the bias joins the matrix product, and a frozen weight gets no gradient."""

import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_kernels.megatron.patching import Function, Fusion, Plan

MODULE = "megatron.core.tensor_parallel.layers"
FUNCTION = "LinearWithGradAccumulationAndAsyncCommunication"


def row_product(linear: Any, x: Tensor) -> Tensor:
    """Returns a RowParallelLinear's output, without its bias, for an input that is split."""
    layers = sys.modules[MODULE]
    part = layers.linear_with_grad_accumulation_and_async_allreduce(
        input=x,
        weight=linear.weight,
        bias=None,
        gradient_accumulation_fusion=linear.gradient_accumulation_fusion,
        async_grad_allreduce=False,
        sequence_parallel=False,
    )
    if linear.sequence_parallel:
        return layers.reduce_scatter_to_sequence_parallel_region(part)
    whole = linear.is_expert_without_slicing
    return part if whole else layers.reduce_from_tensor_model_parallel_region(part)


def _product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # F.linear gives a view, which autograd would forbid the caller to write to.
    return F.linear(x, weight, bias).detach()


def _plan(plan: Plan, layers: ModuleType) -> None:
    plan.expect_known(layers, FUNCTION)  # its backward too, which reads what we leave in ctx
    function = getattr(layers, FUNCTION)
    original: Function = function.forward

    @torch.amp.custom_fwd(device_type="cuda")  # as the fork's has, in a deprecated spelling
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
        if bias is None or bias.dtype != x.dtype or not plan.session.holds("linear-bias"):
            return original(ctx, x, weight, bias, *flags)
        plan.session.use("linear-bias")
        return with_bias(ctx, x, weight, bias, *flags)

    plan.set(function, "forward", staticmethod(forward))


def _plan_frozen(plan: Plan, layers: ModuleType) -> None:
    plan.expect_known(layers, FUNCTION)
    function = getattr(layers, FUNCTION)
    original = function.backward

    @torch.amp.custom_bwd(device_type="cuda")
    def of_frozen(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy.matmul(ctx.saved_tensors[1])
        if ctx.async_grad_allreduce:
            dist.all_reduce(dx, group=layers.get_tensor_model_parallel_group())
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return dx, None, dbias, None, None, None

    def backward(ctx: Any, dy: Tensor) -> Any:
        if ctx.needs_input_grad[1] or ctx.sequence_parallel or not plan.session.holds(plan.name):
            return original(ctx, dy)
        plan.session.use(plan.name)
        return of_frozen(ctx, dy)

    plan.set(function, "backward", staticmethod(backward))


PATCHES = (Fusion("linear-bias", MODULE, _plan), Fusion("frozen-weights", MODULE, _plan_frozen))
