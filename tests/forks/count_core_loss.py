"""Prints the bytes that core's default loss and ours move, as multiples of the 16-bit logits."""

import cuda_on_cpu
import torch
import torch.distributed as dist

import megatron_kernels as mk
from tools.step_counter import Counter

cuda_on_cpu.redirect()

from megatron.core import parallel_state, tensor_parallel  # noqa: E402

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
parallel_state.initialize_model_parallel()
for loss in (tensor_parallel.vocab_parallel_cross_entropy, mk.vocab_parallel_cross_entropy):
    logits = torch.empty(64, 1, 262144, dtype=torch.bfloat16, requires_grad=True)
    with Counter() as counter:
        torch.autograd.grad(loss(logits, torch.zeros(64, 1, dtype=torch.long)).sum(), logits)
    moved = sum(tally.bytes for tally in counter.tallies.values())
    print(round(moved / logits.nbytes))
