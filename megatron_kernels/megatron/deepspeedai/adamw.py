"""AdamW on every device. Off CUDA, deepspeedai's fork takes torch's Adam, whose decay is L2."""

import inspect
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron.patching import Patch, Plan

_DECOUPLED = "decoupled_weight_decay"


def _plan(plan: Plan, module: ModuleType) -> None:
    def note_l2_decay(optimizer: torch.optim.Optimizer) -> None:
        if any(group["weight_decay"] and not group[_DECOUPLED] for group in optimizer.param_groups):
            plan.session.note("this checkpoint was trained with Adam and L2 decay, and keeps it")

    def adamw_unless_resumed(*args: Any, **kwargs: Any) -> torch.optim.Adam:
        """The kind of decay is saved with each group, so a checkpoint brings back its own."""
        optimizer = torch.optim.Adam(*args, **kwargs, decoupled_weight_decay=True)
        optimizer.register_load_state_dict_post_hook(note_l2_decay)
        return optimizer

    # argonne-lcf's has no such name: its `adam` and `adamw` are separate choices.
    if vars(module).get("Adam") is not torch.optim.Adam:
        return
    if _DECOUPLED in inspect.signature(torch.optim.Adam).parameters:
        return plan.set(module, "Adam", adamw_unless_resumed)
    # The distributed optimizer checks its class, and an older torch's AdamW is no Adam.
    plan.set(module, "Adam", torch.optim.AdamW)
    plan.set(module.distrib_optimizer, "Adam", torch.optim.AdamW)


PATCHES = (Patch("adamw", "megatron.optimizer", _plan),)
