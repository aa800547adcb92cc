"""Compiles, in parallel and before the first step, the kernels that a run's arguments call for.

Each op is called on a few rows of the right width. One that is missed compiles on first use.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import backends, ops
from megatron_kernels.megatron import usage
from megatron_kernels.megatron.usage import option

_ROWS = 8


def load(args: Namespace) -> None:
    """Takes the place of `megatron.fused_kernels.load`, and so must run no collective."""
    device = backends.default_device()
    # The forks' checkpoint tools call this with only some of the arguments.
    if backends.backend_for(device).compiled and option(args, "padded_vocab_size"):
        with ops.prebuilding(), torch.enable_grad():
            for outputs in _calls(args, device):
                torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


def _calls(args: Namespace, device: torch.device) -> Iterator[tuple[Tensor, ...]]:
    fused, dtype, ranks = usage.fused(args), args.params_dtype, args.tensor_model_parallel_size

    def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)

    def rows(width: int, dtype: torch.dtype = dtype) -> Tensor:
        return empty(_ROWS, 2, width, dtype=dtype)

    def bias(width: int) -> Tensor | None:
        return empty(width) if option(args, "add_bias_linear", True) else None

    if "softmax" in fused:
        keys = args.seq_length
        masks = [None, empty(1, 1, _ROWS, keys, dtype=torch.bool)]
        dropout = args.attention_dropout if "attention-dropout" in fused else 0.0
        for mask in masks if args.reset_attention_mask else masks[:1]:
            for p in {dropout, 0.0}:  # evaluation has none
                scores = empty(1, 2, _ROWS, keys)
                yield (mk.scaled_masked_softmax(scores, mask, causal=True, dropout_p=p),)

    hidden, rms = args.hidden_size, option(args, "normalization") == "rmsnorm"
    stream = torch.float32 if args.fp32_residual_connection else dtype
    norm = {"weight": empty(hidden), "out_dtype": dtype}
    norm["zero_centered"] = not rms and option(args, "apply_layernorm_1p")
    if "norm" in fused and rms:
        yield (mk.rms_norm(rows(hidden, stream), (hidden,), **norm),)
    elif "norm" in fused:
        # Only the fork's GPU class saves the output, and its final norm does so regardless.
        gpu_class = "megatron.model.fused_layer_norm" in sys.modules
        may_save_output = gpu_class and hasattr(args, "mem_efficient_ln")
        for saves in {may_save_output, may_save_output and args.mem_efficient_ln}:
            x, shift = rows(hidden, stream), empty(hidden)
            yield (mk.layer_norm(x, (hidden,), bias=shift, memory_efficient=saves, **norm),)

    for training in (True, False):
        terms = rows(hidden), bias(hidden), rows(hidden, stream), args.hidden_dropout, training
        if "dropout-add" in fused:
            yield (mk.bias_dropout_add(*terms),)
        if "dropout-add-norm" in fused and rms:
            yield mk.bias_dropout_add_rms_norm(*terms, **norm)
        elif "dropout-add-norm" in fused:
            yield mk.bias_dropout_add_layer_norm(*terms, norm_bias=empty(hidden), **norm)

    inner = args.ffn_hidden_size // ranks
    if "bias-gelu" in fused:
        yield (mk.bias_gelu(rows(inner), bias(inner)),)
    if "swiglu" in fused:
        gate = "second" if option(args, "glu_activation") else "first"
        yield (mk.swiglu(rows(2 * inner), bias(2 * inner), gate=gate),)

    if "cross-entropy" in fused:
        target = torch.zeros(_ROWS, 2, dtype=torch.long, device=device)
        for kind in {dtype if "half-logits" in fused else torch.float32, torch.float32}:
            logits = rows(args.padded_vocab_size // ranks, kind)
            yield (mk.vocab_parallel_cross_entropy(logits, target),)

    if "rotary" in fused:
        rotated = int(args.kv_channels * option(args, "rotary_percent", 1))
        table = empty(_ROWS, 1, rotated + rotated % 2).detach()
        yield (mk.rotary_embedding(rows(args.kv_channels), table, table),)
