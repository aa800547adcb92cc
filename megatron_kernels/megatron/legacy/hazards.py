"""Faults of the forks that no patch mends. Each function returns its warning, where it applies."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.legacy import positions
from megatron_kernels.megatron.patching import Job, Patch, Session
from megatron_kernels.megatron.patching.job import read_deepspeed_config


def _is_pipeline(job: Job) -> bool:
    return job.has("PipelineModule", "GPTModelPipe")


def _positions(job: Job) -> str:
    if job.option("use_rotary_position_embeddings"):
        return "rotary"
    return getattr(job.option("position_embedding_type"), "name", "absolute")


def _wrong_recomputation(job: Job) -> str | None:
    """Returns a warning if the pipeline model would recompute attention with other masks.

    DeepSpeed restores its own generators only, and Megatron uses them only if told to.
    """
    recomputes = job.option("checkpoint_activations") or (
        job.option("recompute_granularity") == "full"
        and job.option("recompute_method") == "uniform"
    )
    if (
        recomputes
        and _is_pipeline(job)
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
    """Returns a warning if --load has a DeepSpeed checkpoint for a plain run, or the reverse.

    Each kind is found through a file of its own, and without that the fork starts anew.
    """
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
    types = (vars(module).get("attn_mask_type") for module in job.modules)
    if not job.option("reset_attention_mask") or any(t and t.name != "causal" for t in types):
        return None
    if not _is_pipeline(job):
        flags = (f"use_flash_attn_{kind}" for kind in ("v1", "v2", "triton", "builder"))
        return (flag := job.given(*flags)) and (
            f"{flag} ignores --reset-attention-mask, so tokens will see earlier documents; give "
            "`run` the option `--attention sdpa` in its place"
        )
    remedy = (
        "add --no-pipeline-parallel" if "no_pipeline_parallel" in job.args else "drop --deepspeed"
    )
    return (
        "the pipeline model ignores --reset-attention-mask, so tokens will see earlier "
        f"documents; {remedy}"
    )


def _sequence_split_twice(job: Job) -> str | None:
    splits = job.option("sequence_parallel") and job.args.tensor_model_parallel_size > 1
    if splits and job.has("GPTModel") and not _is_pipeline(job):
        return (
            "outside the pipeline model, --sequence-parallel splits the sequence twice; drop it, "
            "or give --deepspeed without --no-pipeline-parallel"
        )
    return None


def _unconvertible_checkpoint(job: Job) -> str | None:
    if job.option("embed_layernorm") and job.option("deepspeed") and job.option("save"):
        return (
            "the fork's deepspeed_to_megatron.py will fail on these checkpoints, because of "
            "--embed-layernorm. They do resume; docs/train.md has the repair"
        )
    return None


def _rounds_frequencies(job: Job) -> bool:
    # deepspeedai's pipeline model computes its angles once, outside the model.
    outside = hasattr(job.args, "use_rotary_position_embeddings") and _is_pipeline(job)
    # DeepSpeed cast a model's buffers with its parameters, until it got this setting.
    keeps_buffers = hasattr(sys.modules.get("deepspeed.runtime.constants"), "BUFFER_DTYPE")
    if outside or (job.option("deepspeed") and keeps_buffers):
        return False
    return any(positions.casts_with_the_model(sys.modules.get(name)) for name in positions.MODULES)


def _rounded_positions(job: Job) -> str | None:
    if job.args.params_dtype == torch.float32:
        return None
    if _positions(job) == "alibi" or (_positions(job) == "rotary" and _rounds_frequencies(job)):
        what = "ALiBi bias" if _positions(job) == "alibi" else "rotary positions"
        exact = round(2 / torch.finfo(job.args.params_dtype).eps)
        return (
            f"this fork rounds its {what} to 16 bits, and so cannot tell neighbours apart past "
            f"position {exact} or so. It is left so that checkpoints keep their meaning; for a "
            "new model add `--enable fp32-positions`"
        )
    return None


def _wrong_angles(job: Job) -> str | None:
    if _positions(job) != "rotary":
        return None
    if not positions.confuses_tables_with_angles():
        if job.option("ds_sequence_parallel_size", 1) > 1:
            return (
                "under --ds-sequence-parallel-size, this fork starts the rotary positions from 0 "
                "on every rank, and so trains another model than it does without that option"
            )
    elif (
        not _is_pipeline(job)
        and not job.given("force_ds_sequence_parallel")
        and job.option("ds_sequence_parallel_size", 1) == 1
    ):
        return (
            "outside the pipeline model, this fork's rotary embedding takes cosines for angles. "
            "Add `--enable rope-angles` for a new model, and for weights from Hugging Face, the "
            "pipeline model or another fork. Leave it out only for a checkpoint trained this way"
        )
    return None


def _engine_has(phrase: str) -> bool:
    engine = sys.modules.get("deepspeed.runtime.engine")
    return engine is not None and patching.contains(engine, phrase)


def _config_without_zero(job: Job, dtype: torch.dtype) -> dict[str, Any]:
    """Returns DeepSpeed's config if the job has this dtype and no ZeRO, and else an empty one."""
    path = job.option("deepspeed") and job.option("deepspeed_config", None)
    if job.args.params_dtype != dtype or not isinstance(path, str) or not Path(path).is_file():
        return {}
    config = read_deepspeed_config(Path(path))
    zero = config.get("zero_optimization") or {}
    return {} if zero is True or zero.get("stage", 0) > 0 else config


def _unscaled_loss(job: Job) -> str | None:
    """Returns a warning for fp16 without ZeRO, where DeepSpeed since 0.18.3 scales no loss."""
    only_for_zero = "ZeROOptimizer): loss = self.optimizer.scale_if_loss(loss) elif self.torch_auto"
    if _config_without_zero(job, torch.float16) and _engine_has(only_for_zero):
        return (
            "without ZeRO, this DeepSpeed never scales an fp16 loss, yet divides the gradients by "
            "the scale; set zero_optimization's stage to 1 in its config, or use bf16"
        )
    return None


def _sums_in_bf16(job: Job) -> str | None:
    """Returns a warning if gradients are summed in bf16, DeepSpeed's default since 0.17.6."""
    config, args = _config_without_zero(job, torch.bfloat16), job.args
    if not config or args.global_batch_size <= args.micro_batch_size * args.data_parallel_size:
        return None
    asked = config.get("data_types", {}).get("grad_accum_dtype")
    if asked or not _engine_has("is None: grad_accum_dtype = model_dtype"):
        return None
    return (
        "this DeepSpeed sums the gradients of its micro-batches in bf16; in its "
        "config, set data_types' grad_accum_dtype to fp32 and zero_optimization's stage to 1"
    )


HAZARDS = (
    _wrong_angles,
    _rounded_positions,
    _wrong_recomputation,
    _checkpoint_of_the_other_kind,
    _ignored_document_masks,
    _sequence_split_twice,
    _unconvertible_checkpoint,
    _unscaled_loss,
    _sums_in_bf16,
)
_REMEDIES = {_wrong_angles: "rope-angles", _rounded_positions: "fp32-positions"}


def _get_model(session: Session, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    chunks = theirs(*args, **kwargs)
    job = Job(sys.modules["megatron.training"].get_args(), chunks)
    for hazard in HAZARDS:
        if not session.holds(_REMEDIES.get(hazard, "")) and (text := hazard(job)):
            session.note(text, "WARNING")
    return chunks


PATCHES = (Patch.forwarding("startup", "megatron.training", "get_model", _get_model),)
