"""Compiles, in parallel and before the first step, the kernels that a run's arguments call for.

Each fusion calls its ops on a few rows of the right width. Anything else compiles on first use.
"""

import dataclasses
from argparse import Namespace

import torch
from torch import Tensor

from megatron_kernels import backends, ops
from megatron_kernels.megatron.fusions import FUSIONS
from megatron_kernels.megatron.fusions.fusion import Run
from megatron_kernels.megatron.stand_ins import extensions


def load(args: Namespace) -> None:
    """Takes the place of `megatron.fused_kernels.load`, and so must run no collective."""
    run = Run(args)
    # The forks' checkpoint tools call this with only some of the arguments.
    if backends.backend_for(run.device).compiled and run.option("padded_vocab_size"):
        with ops.prebuilding():
            warm_up(run)


def warm_up(run: Run) -> None:
    """Makes the calls of training, and of evaluation."""
    by_extension = extensions.still_run() if run.ahead else []
    for training in (True, False):
        phase = dataclasses.replace(run, training=training)
        with torch.set_grad_enabled(training):
            for fusion in (f for f in FUSIONS if phase.uses(f) or f.name in by_extension):
                for result in fusion.warm_up(phase):
                    outputs = (result,) if isinstance(result, Tensor) else result
                    if training:
                        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])
