"""Faults of the forks that no patch mends. Each function returns its warning, where it applies."""

import sys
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


def _runs_gpt() -> bool:
    return Path(sys.argv[0]).name.startswith("pretrain_gpt")


def _ignored_document_masks(args: Namespace) -> str | None:
    if not (_option(args, "reset_attention_mask") and _is_pipeline_model(args) and _runs_gpt()):
        return None
    remedy = "add --no-pipeline-parallel" if "no_pipeline_parallel" in args else "drop --deepspeed"
    return (
        "the pipeline model ignores --reset-attention-mask, so tokens will see earlier "
        f"documents; {remedy}"
    )


def _sequence_split_twice(args: Namespace) -> str | None:
    splits = _option(args, "sequence_parallel") and args.tensor_model_parallel_size > 1
    if splits and _runs_gpt() and not _is_pipeline_model(args):
        return (
            "outside the pipeline model, --sequence-parallel splits the sequence twice; drop it, "
            "or give --deepspeed without --no-pipeline-parallel"
        )
    return None


def _unconvertible_checkpoint(args: Namespace) -> str | None:
    if _option(args, "embed_layernorm") and _option(args, "deepspeed") and _option(args, "save"):
        return (
            "the fork's deepspeed_to_megatron.py will fail on these checkpoints, because of "
            "--embed-layernorm. They do resume; docs/forks.md has the repair"
        )
    return None


HAZARDS = (
    _wrong_recomputation,
    _checkpoint_of_the_other_kind,
    _ignored_document_masks,
    _sequence_split_twice,
    _unconvertible_checkpoint,
)
