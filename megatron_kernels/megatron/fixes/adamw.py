"""AdamW on every device. Off CUDA, deepspeedai's fork takes torch's Adam, whose decay is L2."""

import inspect
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch

_DECOUPLED = "decoupled_weight_decay"


def _warn_of_l2_decay(optimizer: torch.optim.Optimizer) -> None:
    if any(group["weight_decay"] and not group[_DECOUPLED] for group in optimizer.param_groups):
        patching.warn(
            "this checkpoint was trained with Adam and L2 decay, and goes on that way. On CUDA "
            "the fork uses AdamW; to change to that now, add `--enable adamw-on-resume`"
        )


def _adamw_unless_resumed(*args: Any, **kwargs: Any) -> torch.optim.Adam:
    """Returns torch's Adam with decoupled weight decay, which makes it AdamW.

    The kind of decay is saved with each group, so an older checkpoint brings back its own.
    """
    optimizer = torch.optim.Adam(*args, **kwargs, decoupled_weight_decay=True)
    optimizer.register_load_state_dict_post_hook(_warn_of_l2_decay)
    return optimizer


def _plan(module: ModuleType, *, on_resume: bool = False) -> list[Edit]:
    # argonne-lcf's has no such name: its `adam` and `adamw` are separate choices.
    if vars(module).get("Adam") not in (torch.optim.Adam, _adamw_unless_resumed):
        return []
    if not on_resume and _DECOUPLED in inspect.signature(torch.optim.Adam).parameters:
        return [Edit(module, "Adam", _adamw_unless_resumed)]
    # The distributed optimizer checks its class, and an older torch's AdamW is no Adam.
    return [Edit(owner, "Adam", torch.optim.AdamW) for owner in (module, module.distrib_optimizer)]


PATCHES = (
    Patch("adamw", "megatron.optimizer", _plan),
    Patch("adamw-on-resume", "megatron.optimizer", lambda module: _plan(module, on_resume=True)),
)
