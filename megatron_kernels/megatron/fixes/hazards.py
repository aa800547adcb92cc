"""Faults of the forks that no patch mends. Each function returns its warning, where it applies."""

from argparse import Namespace
from pathlib import Path
from typing import Any


def _option(args: Namespace, name: str) -> Any:
    """None in a fork that lacks it."""
    return getattr(args, name, None)


def _is_pipeline_model(args: Namespace) -> bool:
    return bool(_option(args, "deepspeed") and not _option(args, "no_pipeline_parallel"))


def _wrong_recomputation(args: Namespace) -> str | None:
    """DeepSpeed restores its own generators only, and Megatron uses them only if told to."""
    recomputes = _option(args, "checkpoint_activations") or (
        _option(args, "recompute_granularity") == "full"
        and _option(args, "recompute_method") == "uniform"
    )
    if (
        recomputes
        and _is_pipeline_model(args)
        and _option(args, "attention_dropout")
        and not _option(args, "deepspeed_activation_checkpointing")
    ):
        return (
            "the pipeline model will recompute attention with other dropout masks, and so give "
            "wrong gradients, with or without these kernels; "
            "add --deepspeed-activation-checkpointing"
        )
    return None


def _checkpoint_of_the_other_kind(args: Namespace) -> str | None:
    """Each kind is found through a file of its own, and without that the fork starts anew."""
    if not _option(args, "load") or _option(args, "load_tag"):
        return None
    folder = Path(args.load)
    of_deepspeed = any((folder / name).is_file() for name in ("latest", "latest_universal"))
    of_megatron = (folder / "latest_checkpointed_iteration.txt").is_file()
    if _option(args, "deepspeed") and of_megatron and not of_deepspeed:
        remedy = "drop --deepspeed"
    elif not _option(args, "deepspeed") and of_deepspeed and not of_megatron:
        remedy = "add --deepspeed"
    else:
        return None
    return (
        f"the fork will overlook the checkpoint in {folder} and start from random weights; "
        f"{remedy}, as in the run that saved it, or convert it"
    )


HAZARDS = (_wrong_recomputation, _checkpoint_of_the_other_kind)
