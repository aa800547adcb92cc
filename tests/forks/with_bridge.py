"""Runs each argument as a Python program that may call Megatron Bridge, with or without a GPU."""

import sys

import cuda_on_cpu
import torch
import torch.distributed as dist
from torch.utils import _device

if not torch.cuda.is_available():
    # This lists torch's factories, once. If it got the shim's, transformers' RoPE would be garbage.
    _device._device_constructors()
    cuda_on_cpu.redirect()
    start = dist.init_process_group
    dist.init_process_group = lambda backend=None, **options: start("gloo", **options)
for program in sys.argv[1:]:
    exec(program, {})
