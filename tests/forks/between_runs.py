"""Checks that a real apex and Transformer Engine keep nothing from one run of `verify`."""

import contextlib
import os
import sys
from argparse import Namespace
from pathlib import Path

import cuda_on_cpu
import torch

from megatron_kernels import megatron, ops
from megatron_kernels.megatron.patching import Options
from megatron_kernels.megatron.verify import arguments, training


def apexs_norm_launches(*disabled):
    megatron.start(Options(disabled=frozenset(disabled)))
    from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction

    before = ops.launch_counts.total()
    FusedLayerNormAffineFunction.apply(torch.randn(2, 64), *torch.ones(2, 64), [64], 1e-5, False)
    training.forget_fork(Path("/nowhere/script.py"))
    return ops.launch_counts.total() - before


assert apexs_norm_launches("kernels") == 0
assert apexs_norm_launches() == 1

cuda_on_cpu.redirect()
from megatron.core.transformer.enums import AttnBackend  # noqa: E402

base = sys.modules["transformer_engine.pytorch.module.base"]
base._ub_communicators, os.environ["NVTE_UNFUSED_ATTN"] = {}, "0"  # as a first run leaves them
args = Namespace(attention_backend=AttnBackend.flash)
with contextlib.ExitStack() as cleanup:
    arguments.Sandbox(cleanup).change(args, fused=False, in_fp32=True)
assert args.attention_backend == AttnBackend.unfused
assert base._ub_communicators is os.environ.get("NVTE_UNFUSED_ATTN") is None
