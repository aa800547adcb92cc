"""One tensor-parallel rank, with a dropout generator of its own."""

import contextlib
import functools

import torch
import torch.distributed as dist


@functools.cache
def get_tensor_model_parallel_group():
    return dist.new_subgroups(1)[0]


class Tracker:
    state = torch.Generator().manual_seed(7).get_state()

    @contextlib.contextmanager
    def fork(self):
        outer = torch.get_rng_state()
        torch.set_rng_state(Tracker.state)
        yield
        Tracker.state = torch.get_rng_state()
        torch.set_rng_state(outer)


def get_cuda_rng_tracker():
    return Tracker()
