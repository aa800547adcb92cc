"""Faults of the forks that no patch mends. Each function returns its warning, where it applies."""

from pathlib import Path

from megatron_kernels.megatron.job import Job


def _wrong_recomputation(job: Job) -> str | None:
    """DeepSpeed restores its own generators only, and Megatron uses them only if told to."""
    recomputes = job.option("checkpoint_activations") or (
        job.option("recompute_granularity") == "full"
        and job.option("recompute_method") == "uniform"
    )
    if (
        recomputes
        and job.model.is_pipeline
        and job.option("attention_dropout")
        and not job.option("deepspeed_activation_checkpointing")
    ):
        return (
            "the pipeline model will recompute attention with other dropout masks, and so give "
            "wrong gradients, with or without these kernels; "
            "add --deepspeed-activation-checkpointing"
        )
    return None


def _checkpoint_of_the_other_kind(job: Job) -> str | None:
    """Each kind is found through a file of its own, and without that the fork starts anew."""
    if not job.option("load") or job.option("load_tag"):
        return None
    folder = Path(job.args.load)
    of_deepspeed = any((folder / name).is_file() for name in ("latest", "latest_universal"))
    of_megatron = (folder / "latest_checkpointed_iteration.txt").is_file()
    if job.option("deepspeed") and of_megatron and not of_deepspeed:
        remedy = "drop --deepspeed"
    elif not job.option("deepspeed") and of_deepspeed and not of_megatron:
        remedy = "add --deepspeed"
    else:
        return None
    return (
        f"the fork will overlook the checkpoint in {folder} and start from random weights; "
        f"{remedy}, as in the run that saved it, or convert it"
    )


def _ignored_document_masks(job: Job) -> str | None:
    if not (job.option("reset_attention_mask") and job.model.is_pipeline and job.is_causal):
        return None
    remedy = (
        "add --no-pipeline-parallel" if "no_pipeline_parallel" in job.args else "drop --deepspeed"
    )
    return (
        "the pipeline model ignores --reset-attention-mask, so tokens will see earlier "
        f"documents; {remedy}"
    )


def _sequence_split_twice(job: Job) -> str | None:
    splits = job.option("sequence_parallel") and job.args.tensor_model_parallel_size > 1
    if splits and job.model.is_gpt and not job.model.is_pipeline:
        return (
            "outside the pipeline model, --sequence-parallel splits the sequence twice; drop it, "
            "or give --deepspeed without --no-pipeline-parallel"
        )
    return None


def _unconvertible_checkpoint(job: Job) -> str | None:
    if job.option("embed_layernorm") and job.option("deepspeed") and job.option("save"):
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
