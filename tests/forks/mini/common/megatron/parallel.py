"""Tensor-parallel ranks, each with a dropout generator of its own."""

import contextlib
import functools

import torch
import torch.distributed as dist

from .global_vars import get_args


@functools.cache
def get_tensor_model_parallel_group():
    return dist.new_subgroups(get_args().tensor_model_parallel_size)[0]


def get_tensor_model_parallel_rank():
    return dist.get_rank() % get_args().tensor_model_parallel_size


def get_pipeline_model_parallel_rank():
    return 0


def get_data_parallel_rank():
    return dist.get_rank() // get_args().tensor_model_parallel_size


def get_sequence_parallel_group():
    return dist.group.WORLD


def get_sequence_parallel_world_size():
    return get_args().ds_sequence_parallel_size


class Tracker:
    def __init__(self):
        self.state = torch.Generator().manual_seed(7 + get_tensor_model_parallel_rank()).get_state()

    def get_states(self):
        return {"model-parallel-rng": self.state}

    def set_states(self, states):
        (self.state,) = states.values()

    @contextlib.contextmanager
    def fork(self):
        outer = torch.get_rng_state()
        torch.set_rng_state(self.state)
        yield
        self.state = torch.get_rng_state()
        torch.set_rng_state(outer)


get_cuda_rng_tracker = functools.cache(Tracker)
