#!/usr/bin/env python3
"""Times what a kernel costs besides its run: compiling it, and the host's part of a call.

It needs no GPU, only the compilers of tools/install_toolchains.sh. Run it on an idle machine.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import settings
from megatron_kernels.bench import timing
from megatron_kernels.checks import cases
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes
from megatron_kernels.cli.output import table
from megatron_kernels.runtime import kernel

ARCHS = {"cuda": "sm_90", "hip": "gfx90a", "sycl": "pvc", "cuda-emulated": "sm_90"}
ROUNDS = 400


def compile_seconds(name: str, arch: str) -> float:
    """CPU time for a bf16 LayerNorm of 2048 columns, as the mean of forward and backward."""
    backend = mk.backends.get_backend(name)
    (target,) = backend.build_targets([arch])
    case = cases.Case(WORKLOADS["layer_norm"], (1, 1, 1, 2048), Dtypes.all(torch.bfloat16))
    specs = cases.record([case], backend, target).specs(backend, target)
    before = children_seconds()
    backend.build(specs, target)
    return (children_seconds() - before) / len(specs)


def children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


class OnlyAllocates(torch.autograd.Function):
    """A LayerNorm that only allocates its results: the least that one written in Python can do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: tuple[int], weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias, x.new_empty(1), x.new_empty(1))
        return torch.empty_like(x)


def host_microseconds() -> dict[str, float]:
    """The benchmark's host times, on the CPU and with the launch left out."""
    with mk.use_backend("cuda-emulated"):
        mk.layer_norm(torch.randn(1, 128), 128, *torch.randn(2, 128))
        (instance,) = kernel.instances.values()
        # An empty foreign call that returns 0: the arguments start with a null stream.
        instance._launch = ctypes.CDLL(None).strlen
        times = timing.host_microseconds(
            torch.device("cpu"), torch.float32, ROUNDS, bare=OnlyAllocates.apply
        )
    return {
        "mk.layer_norm, without the launch": times["mk.layer_norm"],
        "a bare autograd.Function": times["bare"],
        "F.layer_norm on the CPU": times["F.layer_norm"],
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ[settings.CACHE] = empty_cache
        rows = [
            (f"compiling for {name}", f"{compile_seconds(name, arch):.1f} s")
            for name, arch in ARCHS.items()
        ]
        rows += [(name, f"{time:.1f} µs") for name, time in host_microseconds().items()]
    print(table(["quantity", "time"], rows))


if __name__ == "__main__":
    try:
        main()
    except mk.MegatronKernelsError as error:
        sys.exit(str(error))
