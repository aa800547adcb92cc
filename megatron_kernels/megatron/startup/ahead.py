"""What `build --run` compiles: every op's own workloads, at a job's dtype and widths.

A login node cannot build the job's model, so this covers ops that the job may never call.
"""

from collections.abc import Iterator
from pathlib import Path

import torch

from megatron_kernels.backends import Target, schedules
from megatron_kernels.checks import cases
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes
from megatron_kernels.megatron.patching import Job
from megatron_kernels.megatron.patching.job import read_deepspeed_config


def cases_of(job: Job, target: Target) -> Iterator[cases.Case]:
    half = torch.bfloat16 if job.option("bf16") else torch.float16
    dtype = half if job.given("bf16", "fp16") else torch.float32
    for workload in WORKLOADS.values():
        mixes = [Dtypes.all(dtype)]
        if job.option("fp32_residual_connection"):
            mixes = cases.mixes(workload, [dtype, torch.float32])
        elif workload.op in ("rotary", "cross_entropy"):  # whose tables and logits may be fp32
            mixes += [*cases.mixes(workload, [dtype]), Dtypes.all(torch.float32)]
        for width in _widths(job, workload.op, target):
            if width >= workload.least_width:
                yield from (cases.Case(workload, (2, 2, 3, width), mix) for mix in mixes)


def _widths(job: Job, op: str, target: Target) -> set[int]:
    hidden, heads = job.option("hidden_size"), job.option("num_attention_heads")
    lengths = [job.option(f"{part}seq_length") for part in ("", "encoder_", "decoder_")]
    if not (hidden and heads and any(lengths)):  # the sizes will come from a checkpoint
        return set(schedules.widths(target))
    if "softmax" in op:
        longest = max(filter(None, lengths))
        if _changes_length(job):
            lengths += [width for width in schedules.widths(target) if width < longest]
            lengths += [longest - 1, longest // 8 * 8]
        return set(filter(None, lengths))
    if "cross_entropy" in op:  # a rank's share of the vocabulary is a multiple of this option
        return {job.option("make_vocab_size_divisible_by") or 128, 128}
    features = job.option("kv_channels") or hidden // heads
    if op == "rotary":
        return {features, int(features * job.option("rotary_percent", 1))}
    if op == "split_qkv":  # an odd width takes the kernel that serves any partial rotation
        widths = {features, features - (job.option("rotary_percent", 1) < 1)}
        return widths if job.option("qk_layernorm") else set()
    if op in ("permute", "weighted_gated_activation"):
        return _experts_widths(job, op)
    if "norm" in op or "dropout" in op:
        return {hidden, features} if job.option("qk_layernorm") else {hidden}
    mlps = job.option("ffn_hidden_size") or 4 * hidden, job.option("moe_ffn_hidden_size")
    return {width // (job.option("tensor_model_parallel_size") or 1) for width in mlps if width}


def _experts_widths(job: Job, op: str) -> set[int]:
    if not job.option("num_experts") or "moe_ffn_hidden_size" not in job.args:  # it is not core
        return set()
    hidden = job.option("hidden_size")
    if op == "permute":
        return {job.option("moe_latent_size") or hidden}
    usual = 8 * hidden // 3 // 64 * 64  # with --swiglu
    width = job.option("moe_ffn_hidden_size") or job.option("ffn_hidden_size") or usual
    ranks = job.option("expert_tensor_parallel_size") or job.option("tensor_model_parallel_size")
    return {width // (ranks or 1)}


def _changes_length(job: Job) -> bool:
    """Says whether sequences vary in length, as in curriculum learning and in generating text."""
    path = job.option("deepspeed") and job.option("deepspeed_config")
    config = read_deepspeed_config(Path(path)) if path and Path(path).is_file() else {}
    return "out_seq_length" in job.args or "curriculum_learning" in str(config)
