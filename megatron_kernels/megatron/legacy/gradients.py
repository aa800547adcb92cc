"""Repairs of gradients that DeepSpeed and the forks get wrong between them."""

import importlib
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_kernels.megatron.patching import Function, Mismatch, Patch, Plan, contains

_ENGINE, _TRACKER = "deepspeed.runtime.engine", "_CUDA_RNG_STATE_TRACKER"


def _plan_recomputation(plan: Plan, random: ModuleType) -> None:
    """Gives DeepSpeed the fork's generators, so that it rewinds them to recompute a layer."""
    theirs = importlib.import_module("deepspeed.runtime.activation_checkpointing.checkpointing")
    plan.replace(theirs, _TRACKER, getattr(random, _TRACKER))


def _scaled_backward(
    theirs: Function,
    engine: Any,
    loss: Tensor,
    retain_graph: bool = False,
    scale_wrt_gas: bool = True,
) -> Any:
    if engine.fp16_enabled() and not engine.zero_optimization():
        micro_batches = engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        loss, scale = loss.float().clone(), engine.optimizer.loss_scale / micro_batches
        # The gradient is set, not multiplied, so it stays right if DeepSpeed scales the loss too.
        loss.register_hook(lambda gradient: torch.full_like(gradient, scale))
    return theirs(engine, loss, retain_graph, scale_wrt_gas)


def _plan_loss_scale(plan: Plan, module: ModuleType) -> None:
    """From 0.18.3 on, only ZeRO scales an fp16 loss. The other optimizers still divide by it."""
    if contains(module, "scale_if_loss("):
        signature = "def backward(self, loss, retain_graph=False, scale_wrt_gas=True)"
        if not contains(module, signature):  # a decorator hides it from inspect
            raise Mismatch("DeepSpeedEngine.backward takes other arguments")
        plan.wrap(module.DeepSpeedEngine, "backward", _scaled_backward)


def _sums_by_default(engine: Any) -> bool:
    """Says whether this is bf16 without ZeRO, in a config that names no dtype for the sums."""
    is_unnamed = engine._config.grad_accum_dtype is None
    return is_unnamed and engine.bfloat16_enabled() and not engine.zero_optimization()


def _with_fp32_buffers(theirs: Function, engine: Any, *args: Any) -> Any:
    """Gives BF16_Optimizer fp32 sums. DeepSpeed refuses that setting if the config names it."""
    if _sums_by_default(engine):
        engine._config.grad_accum_dtype = "fp32"
    return theirs(engine, *args)


@torch.no_grad()
def _sum_in_fp32(theirs: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
    """For an optimizer with no buffers, keeps the sums in fp32 until the last micro-batch."""
    if _sums_by_default(engine) and not hasattr(engine.optimizer, "update_hp_grads"):
        sums: dict[Tensor, Tensor] = vars(engine).setdefault("gradient_sums", {})
        is_last = engine.is_gradient_accumulation_boundary()
        for parameter in engine.module.parameters() if sums or not is_last else ():
            if (gradient := parameter.grad) is not None:
                is_first, parameter.grad = parameter not in sums, None
                sums[parameter] = gradient.float() if is_first else sums[parameter].add_(gradient)
        while is_last and sums:
            parameter, total = sums.popitem()
            parameter.grad = total.to(parameter.dtype)
    theirs(engine, *args, **kwargs)


def _plan_sums(plan: Plan, module: ModuleType) -> None:
    """From 0.17.6 on, DeepSpeed sums the gradients of bf16 micro-batches in bf16."""
    engine = module.DeepSpeedEngine
    if contains(module, "is None: grad_accum_dtype = model_dtype"):
        plan.wrap(engine, "_configure_bf16_optimizer", _with_fp32_buffers)
        plan.wrap(engine, "allreduce_gradients", _sum_in_fp32)


def _clip(theirs: Function, engine: Any) -> Any:
    """Clips an fp32 pipeline's gradients by their true norm.

    DeepSpeed's counts tied weights twice, and leaves out the norms and biases of later stages.
    """
    if getattr(engine, "num_stages", 1) == 1 or engine.has_moe_layers:
        return theirs(engine)
    trained = [each for each in engine.module.parameters() if each.grad is not None]
    is_first = engine.grid.get_slice_parallel_rank() == 0
    squares = torch.zeros((), device=engine.device)
    for parameter in trained:
        is_own = is_first or getattr(parameter, "tensor_model_parallel", False)
        if is_own and not getattr(parameter, "ds_pipe_replicated", False):
            squares += parameter.grad.norm() ** 2
    dist.all_reduce(squares, group=engine.grid.get_model_parallel_group())
    factor = (engine.gradient_clipping() / (squares.sqrt() + 1e-6)).clamp(max=1)
    for parameter in trained:
        parameter.grad.mul_(factor)
    return squares.sqrt()


def _plan_norm(plan: Plan, module: ModuleType) -> None:
    if hasattr(module.DeepSpeedEngine, "clip_fp32_gradients"):
        plan.wrap(module.DeepSpeedEngine, "clip_fp32_gradients", _clip)


PATCHES = (
    Patch("recomputation", "megatron.mpu.random", _plan_recomputation),
    Patch("recomputation", "megatron.core.tensor_parallel.random", _plan_recomputation),
    Patch("loss-scale", _ENGINE, _plan_loss_scale),
    Patch("fp32-sums", _ENGINE, _plan_sums),
    Patch("gradient-norm", _ENGINE, _plan_norm),
)
