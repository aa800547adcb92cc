"""Runs the script that RECORDED_SCRIPT names, and saves its batches' tokens to RECORDED_TOKENS."""

import os
import runpy

import torch
from megatron.core import tensor_parallel

broadcast, batches = tensor_parallel.broadcast_data, []


def broadcast_and_save(*args):
    batches.append(broadcast(*args))
    if torch.distributed.get_rank() == 0:
        torch.save(batches, os.environ["RECORDED_TOKENS"])
    return batches[-1]


tensor_parallel.broadcast_data = broadcast_and_save
runpy.run_path(os.environ["RECORDED_SCRIPT"], run_name="__main__")
