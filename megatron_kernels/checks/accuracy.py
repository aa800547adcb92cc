"""How a result is judged: against fp64, with at most twice the error of eager torch.

A fixed tolerance would be blind: at 2048 keys, a softmax of zeros is within 0.05 of the truth.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_kernels.backends import backend_for
from megatron_kernels.checks.cases import Case, as_tuple, trainable
from megatron_kernels.checks.workloads import Inputs
from megatron_kernels.checks.workloads.layers import DROPOUT_P
from megatron_kernels.ops import launch_counts
from megatron_kernels.runtime import dropout
from megatron_kernels.runtime.arguments import working_dtype

_CPU = torch.device("cpu")  # references run there: some GPUs have no fp64


class Finding(NamedTuple):
    tensor: str
    error: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.error <= self.bound

    def __str__(self) -> str:
        if not self.bound:
            return self.tensor
        verdict = "within" if self.passed else "above"
        return f"{self.tensor} has error {self.error:.2e}, {verdict} {self.bound:.2e}"


class _Expected(NamedTuple):
    tensor: str
    exact: Tensor
    bound: float


def row_error(actual: Tensor, exact: Tensor) -> float:
    """The largest error, as a fraction of the largest magnitude in its row.

    A row that happens to cancel is measured against the average row. Otherwise its noise would set
    the bound for all the others.
    """
    if exact.numel() == 0:
        return 0.0
    scale = exact.abs().amax(-1, keepdim=True)
    scale = scale.clamp(min=max(float(scale.mean()), torch.finfo(actual.dtype).tiny))
    errors = (actual.to(exact.device).double() - exact).abs() / scale
    return float(errors.nan_to_num(math.inf, math.inf).max())


def rounding_floor(dtype: torch.dtype) -> float:
    """Returns the error that is allowed for a dtype even where eager torch happens to be exact."""
    return max(torch.finfo(dtype).eps, 16 * torch.finfo(torch.float32).eps)


def check(
    case: Case,
    device: torch.device,
    seed: int = 0,
    inputs: Inputs | None = None,
    grads: Sequence[Tensor] | None = None,
) -> list[Finding]:
    """Runs a case forward and backward, and judges each output and gradient."""
    return Checker(case, device, seed, inputs, grads).check()


class Checker:
    """Checks one case repeatedly, as the tuner does for each schedule, against one reference."""

    def __init__(
        self,
        case: Case,
        device: torch.device,
        seed: int = 0,
        inputs: Inputs | None = None,
        grads: Sequence[Tensor] | None = None,
    ) -> None:
        self._case, self._device, self._seed = case, device, seed
        self._make = case.maker(device, seed)
        self._inputs = inputs or case.workload.inputs(self._make)
        self._grads = grads or []
        self._expected: list[_Expected] = []

    def check(self) -> list[Finding]:
        case, inputs, backend = self._case, self._inputs, backend_for(self._device)
        launches = _launches(backend.name)
        with seeded(self._device, self._seed), _poisoned():
            outputs = case.forward(inputs)
            self._grads = self._grads or [self._make.normal(y.shape, y.dtype) for y in outputs]
            given = [tensor.detach() for tensor in (*inputs.values(), *self._grads)]
            copies = [tensor.clone() for tensor in given]
            gradients = torch.autograd.grad(outputs, list(trainable(inputs).values()), self._grads)
        actual = [tensor.detach() for tensor in (*outputs, *gradients)]

        findings = []
        if not all(map(torch.equal, given, copies)):
            findings.append(Finding("an input was modified", math.inf, 0))
            for tensor, copy in zip(given, copies, strict=True):  # for the next check
                tensor.copy_(copy)
        if backend.compiled and all(case.shape) and _launches(backend.name) < launches + 2:
            findings.append(Finding(f"no {backend.name} kernel ran", math.inf, 0))
        self._expected = self._expected or self._expect([tensor.dtype for tensor in actual])
        return [
            Finding(name, row_error(ours, truth), bound)
            for ours, (name, truth, bound) in zip(actual, self._expected, strict=True)
        ] + findings

    def _expect(self, dtypes: Sequence[torch.dtype]) -> list[_Expected]:
        case, inputs, grads = self._case, self._inputs, self._grads
        with seeded(self._device, self._seed):
            bits = dropout.draw_seed("p", DROPOUT_P * case.workload.drops, self._device)
        exact = _reference(case, inputs, grads, bits, _CPU, exact=True)
        # An op that calls torch's matrix products has their error on this device, not on a CPU.
        eager_device = self._device if case.workload.op == "linear_cross_entropy" else _CPU
        eager = _reference(case, inputs, grads, bits, eager_device, exact=False)
        names = [*["y", "y2", "y3"][: len(grads)], *(f"d{name}" for name in trainable(inputs))]
        expected = []
        for name, dtype, theirs, truth in zip(names, dtypes, eager, exact, strict=True):
            floor = rounding_floor(dtype)
            if case.workload.name.endswith("from_output") and name not in ("y", "total"):
                # These start from the rounded y: that error is given up, on top of eager's own.
                floor += 2 * rounding_floor(dtypes[0])
            bound = max(2 * row_error(theirs.to(dtype), truth), floor)
            if truth.dim() == 1 and math.prod(case.shape[:-1]) >= 100 and len(truth) >= 32:
                # On a CPU, torch's norms add up rows in 16 bits, and so would allow a lost row.
                bound = min(bound, floor + 2 * max(map(rounding_floor, case.dtypes)))
            expected.append(_Expected(name, truth, bound))
        return expected


def worst(findings: Sequence[Finding]) -> Finding:
    return max(findings, key=lambda f: f.error / f.bound if f.bound else math.inf)


def _reference(
    case: Case,
    inputs: Inputs,
    grads: Sequence[Tensor],
    bits: Tensor | None,
    device: torch.device,
    exact: bool,
) -> list[Tensor]:
    def copy(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(device)
        moved = moved.double() if exact and moved.is_floating_point() else moved
        return moved.requires_grad_(tensor.requires_grad)

    def drop(values: Tensor) -> Tensor:
        wide = values.to(working_dtype(values.dtype))
        return dropout.formula(wide, DROPOUT_P, bits if bits is None else copy(bits)).to(
            values.dtype
        )

    copies = {name: copy(tensor) for name, tensor in inputs.items()}
    outputs = as_tuple(case.workload.eager(drop, **copies))
    incoming = [grad.to(device).to(y.dtype) for grad, y in zip(grads, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, list(trainable(copies).values()), incoming)
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def _launches(backend: str) -> int:
    return sum(count for (name, _), count in launch_counts.items() if name == backend)


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds the device's generator, and afterwards puts it back."""
    if device.type == "cpu":
        generator = torch.default_generator
    else:
        module = getattr(torch, device.type)
        generator = module.default_generators[
            module.current_device() if device.index is None else device.index
        ]
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def _poisoned() -> Iterator[None]:
    """Makes `torch.empty` fill with NaN, so that an element that is never written shows."""
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)
