"""The forks' two layouts. A job that finds no pointer to its own kind starts anew."""

from pathlib import Path

import torch

from .global_vars import get_args


def _layout(folder):
    if get_args().deepspeed:
        return Path(folder, "latest"), Path(folder, "1/mp_rank_00_model_states.pt")
    file = Path(folder, "iter_0000001/mp_rank_00/model_optim_rng.pt")
    return Path(folder, "latest_checkpointed_iteration.txt"), file


def save_checkpoint(model):
    pointer, file = _layout(get_args().save)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"args": get_args(), "model": model[0].state_dict()}, file)
    pointer.write_text("1")


def load_checkpoint(model, optimizer, scheduler, load_arg="load"):
    pointer, file = _layout(getattr(get_args(), load_arg))
    if pointer.is_file():
        model[0].load_state_dict(torch.load(file)["model"])
