"""Brings the masks of --reset-attention-mask to attention, where the fork would drop them."""

from types import ModuleType
from typing import Any

import torch

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.deepspeedai import flash
from megatron_kernels.megatron.legacy.layer import current_job
from megatron_kernels.megatron.patching import Function, Patch, Plan, Session

NAME = "document-masks"


def _initialize(session: Session, theirs: Function, *args: Any, **kwargs: Any) -> Any:
    """Clears the flags for flash attention, since with them the scripts make no mask at all."""
    result, job = theirs(*args, **kwargs), current_job()
    if not job.option("reset_attention_mask"):
        return result
    if job.option("ds_sequence_parallel_size", 1) > 1 or job.given(
        "force_ds_sequence_parallel", "ds_sequence_parallel_fpdt"
    ):
        raise SettingError(
            "DeepSpeed's sequence parallelism takes no mask, so with --reset-attention-mask tokens "
            "would still see earlier documents. Drop that flag, or split the model with "
            "--tensor-model-parallel-size and --sequence-parallel instead"
        )
    if flag := flash.flag(job):
        session.note(f"{flag} takes no mask, so attention runs as it does without that flag")
        vars(job.args).update({name: False for name in vars(job.args) if "use_flash_attn" in name})
    return result


def _embed(theirs: Function, self: Any, inputs: Any, **kwargs: Any) -> Any:
    """Sends a batch's mask down the pipeline beside its hidden states."""
    hidden = theirs(self, inputs, **kwargs)
    return (hidden, inputs[2]) if current_job().args.reset_attention_mask else hidden


def _layer(theirs: Function, self: Any, inputs: Any, **kwargs: Any) -> Any:
    """Passes the mask to the next layer, also past experts, but not to the final norm."""
    outputs = theirs(self, inputs, **kwargs)
    if not (isinstance(inputs, tuple) and len(inputs) > 1 and inputs[1].dtype == torch.bool):
        return outputs
    hidden, *losses = (each for each in outputs if each is not inputs[1])
    if self.layer_number < current_job().args.num_layers - 1:  # the pipeline counts from 0
        return hidden, inputs[1], *losses
    return (hidden, *losses) if losses else hidden


def _plan_pipeline(plan: Plan, gpt: ModuleType) -> None:
    plan.wrap(gpt.EmbeddingPipe, "forward", _embed)
    plan.wrap(gpt.ParallelTransformerLayerPipe, "forward", _layer)


PATCHES = (
    Patch.forwarding(NAME, "megatron.initialize", "initialize_megatron", _initialize),
    Patch(NAME, "megatron.model.gpt_model", _plan_pipeline),
)
