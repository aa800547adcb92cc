"""Compares one call of an op, on its kernels, with the same call on the op's formula."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.backends import use_backend
from megatron_kernels.checks.accuracy import row_error, seeded
from megatron_kernels.checks.cases import as_tuple
from megatron_kernels.ops import launch_counts


def disagreement(call: partial[Any], device: torch.device) -> str | None:
    """Returns what differs in the results or, with grad enabled, the gradients; or None.

    It leaves the generators and the counts of launches as they were.
    """
    counts = launch_counts.copy()
    try:
        actual = _both_passes(call, device)
        kernels = ", ".join(kernel for _, kernel in launch_counts - counts)
    finally:
        launch_counts.clear()
        launch_counts.update(counts)
    with use_backend("torch"):
        expected = _both_passes(call, device)
    # Both compute in fp32 and round once, so few elements differ, and those by one step.
    spacing = max(2**-14, *(torch.finfo(tensor.dtype).eps for tensor in actual.values()))
    for (name, ours), truth in zip(actual.items(), expected.values(), strict=True):
        worst = row_error(ours, truth.double())
        overall = float(torch.dist(ours.double(), truth.double()) / truth.double().norm())
        if worst > 4 * spacing or overall > spacing:
            return f"{kernels}: {name}, {_describe(ours)}, is off by {worst:.2%}"
    return None


def _both_passes(call: partial[Any], device: torch.device) -> dict[str, Tensor]:
    arguments = (*call.args, *call.keywords.values())
    leaves = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    with seeded(device, 0):
        outputs = as_tuple(call())
        found = {f"result {i}": y for i, y in enumerate(outputs, start=1)}
        if torch.is_grad_enabled():
            gradients = torch.autograd.grad(outputs, leaves, list(map(torch.randn_like, outputs)))
            found |= {f"gradient {i}": dx for i, dx in enumerate(gradients, start=1)}
    return {name: tensor.detach().cpu() for name, tensor in found.items()}  # some GPUs lack fp64


def _describe(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
