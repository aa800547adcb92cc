"""Resuming with --optimizer-cpu-offload.

Core's HybridDeviceOptimizer steps fp32 copies of the weights with an optimizer for each device.
Its own `state` is keyed by the weights, and has to be handed to those after a load.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron.patching import Function, Patch, Plan

NAME = "offload-resume"


def _copies(hybrid: Any) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Yields each copy's optimizer, the copy, and the weight."""
    for optimizer in hybrid.sub_optimizers:
        for copy in (copy for group in optimizer.param_groups for copy in group["params"]):
            yield optimizer, copy, hybrid.inner_param_to_orig_param[copy]


def _hand_over(hybrid: Any) -> None:
    """Gives the loaded state, and the fp32 weights in it, to the optimizer of each device."""
    for optimizer, copy, weight in _copies(hybrid):
        if state := hybrid.state.get(weight):
            copy.data.copy_(state.pop("master_param", copy))
            state.pop("padding", None)  # a flag of the checkpoint's, which core 0.16 copies too
            # Core gives all weights one tensor for the step, which Adam would advance for each.
            moved = {name: x.to(copy.device, copy=name == "step") for name, x in state.items()}
            optimizer.state[copy] = hybrid.state[weight] = {**moved, "master_param": copy}


def _step(theirs: Function, hybrid: Any, *args: Any, **kwargs: Any) -> Any:
    if not hybrid.state:  # the weights may have been loaded without their copies
        for _, copy, weight in _copies(hybrid):
            copy.data.copy_(weight)
    result = theirs(hybrid, *args, **kwargs)
    # Core copies these groups over apex's before each step, so a loaded count would never advance.
    for group in hybrid.param_groups if hybrid.cpu_optimizers else ():
        group.pop("step", None)
    return result


def _plan_hybrid(plan: Plan, module: ModuleType) -> None:
    plan.replace(module.HybridDeviceOptimizer, "_sync_hdo_state_to_sub_optimizers", _hand_over)
    plan.wrap(module.HybridDeviceOptimizer, "step", _step)


def _is_hybrid(self: Any) -> bool:
    return type(self.optimizer).__name__ == "HybridDeviceOptimizer"


def _state_dict(theirs: Function, self: Any) -> Any:
    _allocate(self)
    return theirs(self)


def _allocate(self: Any) -> None:
    """Gives a new optimizer its empty state. Core would take a step on random gradients."""
    if _is_hybrid(self) and not (hybrid := self.optimizer).state:
        for _, copy, weight in _copies(hybrid):
            moments = {name: torch.zeros_like(copy) for name in ("exp_avg", "exp_avg_sq")}
            hybrid.state[weight] = {"step": torch.tensor(0.0), "master_param": weight, **moments}
        _hand_over(hybrid)


def _load(theirs: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    _allocate(self)
    theirs(self, *args, **kwargs)
    if _is_hybrid(self):
        _hand_over(self.optimizer)


def _get_shards(theirs: Function, self: Any, weight: Tensor) -> Any:
    """Leaves the step count out, since the one from before a load would replace the saved one."""
    shards = theirs(self, weight)
    return {name: x for name, x in shards.items() if name != "step"} if _is_hybrid(self) else shards


def _plan_distributed(plan: Plan, module: ModuleType) -> None:
    if hasattr(module, "HybridDeviceOptimizer"):
        plan.wrap(module.DistributedOptimizer, "state_dict", _state_dict)
        plan.wrap(module.DistributedOptimizer, "load_state_dict", _load)
        plan.wrap(module.DistributedOptimizer, "load_parameter_state", _load)
        plan.wrap(module.DistributedOptimizer, "_get_main_param_and_optimizer_states", _get_shards)


def _allow_classes(plan: Plan, package: ModuleType) -> None:
    """Lets torch.load name the two optimizers' classes, which are saved in each group."""
    classes = [vars(package)[name] for name in ("Adam", "CPUAdam") if name in vars(package)]
    torch.serialization.add_safe_globals(classes)


PATCHES = (
    Patch(NAME, "megatron.core.optimizer.cpu_offloading.hybrid_optimizer", _plan_hybrid),
    Patch(NAME, "megatron.core.optimizer.distrib_optimizer", _plan_distributed),
    Patch(NAME, "megatron.core.optimizer", _allow_classes),
)
