"""A sample of each parameter's gradient, and how far two such samples are apart."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

_SAMPLE = 2**18  # elements to keep of one parameter, but at least _LEAST_ROWS of its rows
_LEAST_ROWS = 32


def sample(tensor: Tensor) -> Tensor:
    """Returns evenly spaced rows of a tensor, in fp32.

    The spacing is odd, so that it does not pick the same feature of every head.
    """
    rows = tensor.detach().reshape(-1, tensor.shape[-1]) if tensor.dim() else tensor.reshape(1, 1)
    spacing = min(math.ceil(rows.numel() / _SAMPLE), len(rows) // _LEAST_ROWS) | 1
    return rows[::spacing].to(torch.float32, copy=True)


@contextlib.contextmanager
def collected(parameters: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Collects samples of this rank's gradients, summed over the micro-batches.

    They are taken from autograd, before an optimizer reduces, shards, scales or frees them.
    """
    sums: dict[str, Tensor] = {}

    def add(name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            sums[name] = sample(gradient) + sums.get(name, 0)

    with contextlib.ExitStack() as hooks:
        for name, parameter in parameters.items():
            hooks.enter_context(parameter.register_hook(partial(add, name)))
        yield sums
    sums.update({name: gradient.cpu() for name, gradient in sums.items()})


@contextlib.contextmanager
def given_to(optimizer: Any, parameters: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Collects samples of the gradients at the step of megatron-core's optimizer.

    Core adds gradients straight to `main_grad`, so autograd's hooks see only placeholders.
    """
    samples: dict[str, Tensor] = {}
    step = optimizer.step

    def sample_and_step(*args: Any, **kwargs: Any) -> Any:
        for name, parameter in parameters.items():
            gradient = getattr(parameter, "main_grad", parameter.grad)
            if gradient is not None:
                own = gradient.to_local() if hasattr(gradient, "to_local") else gradient
                samples[name] = sample(own).cpu()
        return step(*args, **kwargs)

    with mock.patch.object(optimizer, "step", sample_and_step):
        yield samples


class Gap(NamedTuple):
    difference: float  # |ours - theirs| / |theirs|
    scale: float  # by how much ours is the larger, along theirs
    scale_noise: float  # the scale that the rest of the difference may give by chance
    focus: float = 0.0  # 1 if one element is all of theirs, and 1 / sqrt(n) if n share it evenly


def gap(ours: Tensor, theirs: Tensor) -> Gap:
    """Measures how far one gradient is from another, in total and in scale.

    Rounding errors have random signs: they add to `difference` but cancel in `scale`.

    An error in a formula seldom cancels, so `scale` shows one that the noise of 16 bits hides.
    It is the worse of the whole tensor's and the median row's, since one weight holds the rows
    of Q, K and V, and V's gradient drowns the others.
    """
    theirs = theirs.double()
    error = ours.double() - theirs
    if not error.isfinite().all() or not theirs.any():
        return Gap(math.inf if error.any() else 0.0, 0.0, 0.0)
    along, squares = (error * theirs).sum(1), theirs.square().sum(1)
    used = squares > 0
    whole, median = along.sum() / squares.sum(), (along[used] / squares[used]).median()
    difference = float(error.norm() / theirs.norm())
    across = float((error - whole * theirs).norm() / theirs.norm())
    # The noise in `theirs` shortens the projection, and few elements cancel less well.
    noise = across**2 + 3 * across / math.sqrt(min(theirs.numel(), 1024))
    focus = float(theirs.square().norm() / squares.sum())
    return Gap(difference, max(float(whole), float(median), key=abs), noise, focus)
