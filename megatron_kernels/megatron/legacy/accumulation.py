"""Adds each micro-batch's gradients to DeepSpeed's sums in one pass, with identical results.

DeepSpeed's bf16 optimizer casts a gradient, adds it and zeroes it, and autograd adds the next one
to those zeros. With fp32 sums that moves 26 bytes a parameter, and this moves 10.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron.patching import Function, Fusion, Plan, Session

NAME = "accumulation"
_SMALL = 2**16  # elements; below this, a launch for each tensor costs more than joining them
_SKIPPED = ("_update_hp_grad", "_update_hp_grads_func")  # the second is gone from 0.19.8 on


def _drop_gradients(theirs: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    if getattr(optimizer, "graph_harvesting", False):  # its graph holds the gradients' addresses
        return theirs(optimizer, *args, **kwargs)
    for group in optimizer.bf16_groups:
        for parameter in group:
            parameter.grad = None


def _accumulate(
    skipped: dict[str, Any],
    session: Session,
    theirs: Function,
    optimizer: Any,
    clear_lp_grads: bool = False,
) -> None:
    if (
        clear_lp_grads
        or optimizer.immediate_grad_update
        or getattr(optimizer, "graph_harvesting", False)
        or getattr(optimizer, "autoep_folding_tp_group", None) is not None
        or any(getattr(getattr(optimizer, n), "__func__", 0) is not f for n, f in skipped.items())
    ):
        return theirs(optimizer, clear_lp_grads)
    session.use(NAME)
    for index, group in enumerate(optimizer.bf16_groups):
        sums, gradients = optimizer.fp32_groups_gradients[index], [p.grad for p in group]
        _add(optimizer.fp32_groups_gradients_flat[index], sums, gradients)
        for place, parameter in enumerate(group):
            if gradients[place] is not None:
                parameter._hp_grad = sums[place]  # DeepSpeed reduces tied weights through this
            # A parameter with no gradient here still counts in the norm: other ranks may use it.
            if getattr(parameter, "_hp_grad", None) is not None:
                optimizer.fp32_groups_has_gradients[index][place] = True


@torch.no_grad()
def _add(flat: Tensor, sums: list[Tensor], gradients: list[Tensor | None]) -> None:
    """Adds the gradients to `sums`, which are consecutive views of `flat`."""
    pairs = [
        (total, g.reshape(-1)) for total, g in zip(sums, gradients, strict=True) if g is not None
    ]
    if pairs and len(pairs) == len(sums) and len(flat) <= _SMALL * len(sums):  # biases and norms
        joined = torch.cat([gradient for _, gradient in pairs])
        flat[: len(joined)].add_(joined)
        return
    for total, gradient in pairs:
        total.add_(gradient)


def _plan(plan: Plan, module: ModuleType) -> None:
    cls = module.BF16_Optimizer
    skipped = {name: getattr(cls, name) for name in _SKIPPED if hasattr(cls, name)}
    methods = "update_hp_grads", "clear_lp_grads", *skipped
    plan.expect_known(module, *(f"BF16_Optimizer.{name}" for name in methods))
    plan.forward(cls, "update_hp_grads", partial(_accumulate, skipped))
    plan.wrap(cls, "clear_lp_grads", _drop_gradients)


PATCHES = (Fusion(NAME, "deepspeed.runtime.bf16_optimizer", _plan),)
