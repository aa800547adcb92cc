"""Which fusions a job has a use for, and what keeps one out. The summary is printed from this."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from megatron_kernels.checks.attention import Problem
from megatron_kernels.megatron.attention import core, flash, sdpa
from megatron_kernels.megatron.fixes import rope
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.model import mlp
from megatron_kernels.megatron.patching import record


class Fusion(NamedTuple):
    wanted: Callable[[Job], object] = lambda job: True  # whether this model has a use for it
    obstacle: Callable[[Job], str | None] = lambda job: None  # the argument that keeps it out


OPT_IN = ("linear-cross-entropy", "sdpa")
SHORTCUTS = ("accumulation", "frozen-weights", "optimizer")  # which skip work, and need no kernel
NOT_OUR_KERNELS = ("sdpa", "flash-sdpa")
_UNTRIED = "the job's device has yet to be tried"


def fusions(job: Job) -> Mapping[str, Fusion]:
    return job.own_fusions or FUSIONS


def uses(job: Job, name: str) -> bool:
    fusion = fusions(job).get(name)
    return bool(fusion and fusion.wanted(job)) and why_not(job, name) is None


def why_not(job: Job, name: str) -> str | None:
    if name in record.off:
        return "switched off"
    if name in record.refused:
        return record.refused[name]
    # DeepSpeed then has an attention, an MLP and a loss of its own.
    fpdt = job.given("ds_sequence_parallel_fpdt") if name != "norm" else None
    absent = None if name in record.applied else "code that it builds on is absent"
    return fpdt or fusions(job)[name].obstacle(job) or absent


def _softmax_obstacle(job: Job) -> str | None:
    if flash.stands_in(job):
        return "flash-sdpa takes its place" if uses(job, "flash-sdpa") else None
    if uses(job, "sdpa"):
        return "--attention sdpa"
    return flash.flag(job) or job.switched_off("masked_softmax_fusion")


def _gelu_obstacle(job: Job) -> str | None:
    # Only where the fork has --swiglu do the other activations take precedence over the fusion.
    others = ("openai_gelu", "onnx_safe", "squared_relu") if "swiglu" in job.args else ()
    no_bias = None if job.option("add_bias_linear", True) else "--disable-bias-linear"
    return job.given(*others) or no_bias or job.switched_off("bias_gelu_fusion")


def _add_norm_obstacle(job: Job) -> str | None:
    return (
        why_not(job, "dropout-add")
        or why_not(job, "norm")
        or job.given("sync_tp_duplicated_parameters")
        or ("--zero-stage 3" if job.option("zero_stage") == 3 else None)
    )


def _splits_loss(job: Job) -> bool:
    split = job.option("ds_sequence_parallel_size", 1) > 1
    return split and job.model.is_gpt and not job.model.is_pipeline


def _makes_half_logits(job: Job) -> bool:
    return job.model.is_gpt and job.dtype != torch.float32 and not uses(job, "linear-cross-entropy")


def _head_obstacle(job: Job) -> str | None:
    loss = "ulysses-loss" if _splits_loss(job) else "cross-entropy"
    return f"it needs {loss}" if why_not(job, loss) else None


def _linear_loss_obstacle(job: Job) -> str | None:
    if not job.model.is_gpt:
        return "it is for GPT's output layer"
    return _head_obstacle(job) or job.given("enable_zbh1_pipeline")


def sdpa_obstacle(job: Job) -> str | None:
    if flag := flash.flag(job):
        return flag
    if not job.is_causal:
        return core.NOT_CAUSAL
    if job.positions == "alibi" and not core.has_exact_alibi(job.dtype):
        return core.ROUNDED_ALIBI
    return _UNTRIED if job.ahead else sdpa.examine(_attention_problem(job)).obstacle


def _flash_obstacle(job: Job) -> str | None:
    obstacle = _UNTRIED if job.ahead else flash.verdict(_attention_problem(job)).obstacle
    return obstacle and f"{obstacle}, so {flash.flag(job)} stores the scores"


def _drops_attention(job: Job) -> bool:
    return job.args.attention_dropout > 0 and not job.option("use_flash_attn_triton")


def attention_kernel(job: Job) -> str | None:
    is_fused = uses(job, "sdpa") or uses(job, "flash-sdpa")
    return sdpa.examine(_attention_problem(job)).kernel.lower() if is_fused else None


def _attention_problem(job: Job) -> Problem:
    """Returns the job's usual attention call, with Q, K and V as views of one projection.

    Any other call is tried when the model makes it.
    """
    args, rate = job.args, job.args.attention_dropout * _drops_attention(job)
    ranks = args.tensor_model_parallel_size * job.option("ds_sequence_parallel_size", 1)
    groups = job.key_value_heads
    heads = args.num_attention_heads // groups
    shape = args.seq_length, args.micro_batch_size, max(groups // ranks, 1), heads + 2
    mixed = torch.empty(*shape, args.kv_channels, dtype=job.dtype, device="meta")
    q, k, v = (x.flatten(2, 3) for x in mixed.split([heads, 1, 1], 3))
    masked = job.has_documents and not flash.flag(job)
    return Problem.of(q, k, v, rate, masked, job.positions == "alibi")._replace(device=job.device)


FUSIONS = {
    "softmax": Fusion(obstacle=_softmax_obstacle),
    "attention-dropout": Fusion(_drops_attention, lambda job: why_not(job, "softmax")),
    "norm": Fusion(obstacle=lambda job: job.switched_off("layer_norm_fusion")),
    "bias-gelu": Fusion(lambda job: job.glu is None, _gelu_obstacle),
    "swiglu": Fusion(lambda job: job.glu == "swiglu", mlp.gate_obstacle),
    "glu": Fusion(lambda job: job.glu not in (None, "swiglu"), mlp.gate_obstacle),
    "dropout-add": Fusion(obstacle=lambda job: job.switched_off("bias_dropout_fusion")),
    "dropout-add-norm": Fusion(obstacle=_add_norm_obstacle),
    "cross-entropy": Fusion(lambda job: not _splits_loss(job)),
    "ulysses-loss": Fusion(_splits_loss),
    "half-logits": Fusion(_makes_half_logits, _head_obstacle),
    "linear-cross-entropy": Fusion(obstacle=_linear_loss_obstacle),
    # A fork that makes tables hands them to DeepSpeed's attention, which rotates for itself.
    "rotary": Fusion(
        lambda job: job.positions == "rotary",
        lambda job: job.ulysses if rope.confuses_tables_with_angles() else None,
    ),
    # BigScience's forks, which lack these two options, need neither fusion.
    "linear-bias": Fusion(lambda job: job.option("add_bias_linear")),
    "qkv": Fusion(
        lambda job: "num_key_value_heads" in job.args,
        lambda job: job.ulysses or (None if flash.stands_in(job) else flash.flag(job)),
    ),
    "sdpa": Fusion(lambda job: not flash.stands_in(job), sdpa_obstacle),
    "flash-sdpa": Fusion(flash.stands_in, _flash_obstacle),
}
