"""Judges the fused run by the unfused one.

Trained weights amplify rounding, so in 16 bits no fixed bound suits every model. Where there is an
fp32 run, the fused gradients may be twice as far from it as the unfused ones are.
"""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron.verify import gradients
from megatron_kernels.megatron.verify.gradients import Gap
from megatron_kernels.megatron.verify.training import Training

_FEWEST_ELEMENTS = 16  # a smaller gradient, as of a classifier's bias, may be all rounding error
_FARTHEST = 0.2  # the most that rounding alone moves the median 16-bit gradient from fp32's
_KEPT = 10  # the number of parameters in a report


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The relative differences that are allowed between two runs."""

    loss: float
    difference: float
    scale: float
    norm: float

    @classmethod
    def of(cls, dtype: torch.dtype, least_spacing: float = 2**-14) -> "Bounds":
        # In fp32, the order of long sums matters more than epsilon. TF32 has fp16's epsilon.
        spacing = max(torch.finfo(dtype).eps, least_spacing)
        if _multiplies_in_tf32():
            spacing = max(spacing, torch.finfo(torch.float16).eps)
        return cls(loss=2 * spacing, difference=16 * spacing, scale=1.5 * spacing, norm=4 * spacing)


def _multiplies_in_tf32() -> bool:
    if not hasattr(torch.backends, "fp32_precision"):  # once that is set, the older getter raises
        return torch.get_float32_matmul_precision() != "highest"
    libraries: tuple[Any, ...] = torch.backends.cuda, torch.backends.mkldnn
    return any(each.matmul.fp32_precision not in ("ieee", "none") for each in libraries)


@dataclasses.dataclass(frozen=True)
class Pair:
    unfused: float
    fused: float
    difference: float

    @classmethod
    def of(cls, unfused: float | None, fused: float | None) -> "Pair | None":
        if unfused is None or fused is None:
            return None
        return cls(unfused, fused, abs(fused - unfused) / (abs(unfused) or 1))


@dataclasses.dataclass(frozen=True)
class Parameter:
    name: str
    rank: int
    difference: float
    scale: float
    scale_bound: float
    share_of_bound: float  # the worse of the two; over 1 fails
    difference_bound: float
    unfused_difference: float | None  # from the fp32 run, if there is one


@dataclasses.dataclass(frozen=True)
class Cost:
    step_ms: float
    peak_gib: float
    launches: int  # of our kernels


@dataclasses.dataclass(frozen=True)
class Report:
    """The result of comparing the runs, for one rank or for the whole job."""

    device: str
    backend: str
    dtype: str
    ranks: int
    bounds: Bounds
    steps: list[Pair]  # the losses
    gradient_norm: Pair | None
    compared: int  # gradients
    beyond_bound: int
    parameters: list[Parameter]  # the worst first
    unfused: Cost
    fused: Cost
    failures: list[str]
    reference: str  # what the gradients are judged by: "fp32" or "unfused"
    comparable: bool  # if not, the failures say why, and do not mean that a kernel is wrong
    notes: list[str] = dataclasses.field(default_factory=list)
    at_fault: list[str] = dataclasses.field(default_factory=list)  # fusions


def compare(
    fused: Training,
    unfused: Training,
    rank: int,
    truth: Training | None = None,
    bounds: Bounds | None = None,
) -> Report:
    bounds = bounds or Bounds.of(fused.dtype)
    steps = list(filter(None, map(Pair.of, unfused.losses, fused.losses)))
    norm = Pair.of(unfused.gradient_norm, fused.gradient_norm)
    overflows = not all(each.isfinite().all() for each in unfused.gradients.values())
    truth = None if overflows else truth
    parameters = list(_parameters(fused, unfused, truth, bounds, rank))
    beyond = sum(each.share_of_bound > 1 for each in parameters)
    if exact := truth and Pair.of(truth.gradient_norm, unfused.gradient_norm):
        bounds = dataclasses.replace(bounds, norm=bounds.norm + 2 * exact.difference)
    obstacles = {
        "the runs did not start from the same weights; seed all that the script draws": (
            fused.weight_sums != unfused.weight_sums
        ),
        "the runs took different numbers of steps": len(fused.losses) != len(unfused.losses),
        "the unfused run launched our kernels, so it is no reference; does the script call them?": (
            unfused.launches > 0
        ),
        "the unfused run's own gradients are not finite; in fp16, fix a lower loss scale": (
            overflows
        ),
        "no gradient was seen": not parameters,
    }
    checks = obstacles | {
        "the loss differs beyond its bound": not all(s.difference <= bounds.loss for s in steps),
        "the norm of the gradients that reached the optimizer differs beyond its bound": (
            norm is not None and not norm.difference <= bounds.norm and not overflows
        ),
        "gradients differ beyond their bounds": beyond > 0 and not overflows,
    }
    return Report(
        device=fused.device,
        backend=fused.backend,
        dtype=str(fused.dtype).removeprefix("torch."),
        ranks=1,
        bounds=bounds,
        steps=steps,
        gradient_norm=norm,
        compared=len(parameters),
        beyond_bound=beyond,
        parameters=_worst(parameters),
        unfused=Cost(unfused.step_ms, unfused.peak_gib, unfused.launches),
        fused=Cost(fused.step_ms, fused.peak_gib, fused.launches),
        failures=[failure for failure, happened in checks.items() if happened],
        reference="fp32" if truth else "unfused",
        comparable=not any(obstacles.values()),
    )


def is_same_model(unfused: Training, truth: Training) -> bool:
    """Returns whether the fp32 run is near enough to the unfused one to be its reference.

    An fp32 run of another batch or another function would let any error pass.
    """
    loss = Pair.of(truth.losses[0], unfused.losses[0])
    errors = [gap.difference for gap in _gaps(unfused, _scaled_like(unfused, truth)).values()]
    has_loss = loss is None or loss.difference <= Bounds.of(unfused.dtype).loss
    return has_loss and statistics.median(errors or [0]) <= _FARTHEST


def _scaled_like(unfused: Training, truth: Training) -> Mapping[str, Tensor]:
    """Returns the fp32 gradients times fp16's loss scale, which is a power of two."""
    sizes = [sum(float(x.norm()) for x in run.gradients.values()) for run in (unfused, truth)]
    is_scaled = unfused.dtype == torch.float16 and all(0 < size < math.inf for size in sizes)
    scale = 2 ** round(math.log2(sizes[0] / sizes[1])) if is_scaled else 1
    return {name: scale * gradient for name, gradient in truth.gradients.items()}


def _gaps(run: Training, reference: Mapping[str, Tensor]) -> dict[str, Gap]:
    gaps = {}
    for name, either in {**run.gradients, **reference}.items():
        if either.numel() >= _FEWEST_ELEMENTS:
            ours, theirs = (
                x.get(name, torch.zeros_like(either)) for x in (run.gradients, reference)
            )
            same = ours.shape == theirs.shape
            gaps[name] = gradients.gap(ours, theirs) if same else Gap(math.inf, 0.0, 0.0)
    return gaps


def _parameters(
    fused: Training, unfused: Training, truth: Training | None, bounds: Bounds, rank: int
) -> Iterator[Parameter]:
    reference = _scaled_like(unfused, truth) if truth else unfused.gradients
    usual = _gaps(unfused, reference) if truth else {}
    # One tensor's error varies by chance, so none is held to less than the typical one.
    typical = statistics.median([gap.difference for gap in usual.values()] or [0])
    for name, (difference, scale, noise, focus) in _gaps(fused, reference).items():
        bound, scale_bound = bounds.difference, bounds.scale + noise
        if theirs := usual.get(name):
            bound = max(2 * theirs.difference, 3 * typical, bounds.difference / 4)
            # On trained weights, rounding in one layer can scale the gradients below it alike,
            # and errors do not cancel where a few elements make up nearly all of a gradient.
            rounding = typical * (1 + 3 * focus)
            scale_bound = noise + max(bounds.scale + 2 * abs(theirs.scale), rounding)
        share = max(difference / bound, abs(scale) / scale_bound)
        unfused_difference = theirs.difference if theirs else None
        yield Parameter(
            name, rank, difference, scale, scale_bound, share, bound, unfused_difference
        )


def _worst(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Returns the parameters that are furthest off, each once, from the rank where it is worst."""
    worst: dict[str, Parameter] = {}
    for each in sorted(parameters, key=lambda each: -each.share_of_bound):
        worst.setdefault(each.name, each)
    return list(worst.values())[:_KEPT]


def merge(reports: Sequence[Report]) -> Report:
    """The ranks' reports as one: the slowest time, the largest memory, and every failure."""

    def cost(costs: list[Cost]) -> Cost:
        times, peaks, launches = zip(*map(dataclasses.astuple, costs), strict=True)
        return Cost(max(times), max(peaks), sum(launches))

    return dataclasses.replace(
        reports[-1],  # of the last pipeline stage, which has the loss
        ranks=len(reports),
        comparable=all(each.comparable for each in reports),
        compared=sum(each.compared for each in reports),
        beyond_bound=sum(each.beyond_bound for each in reports),
        parameters=_worst([parameter for each in reports for parameter in each.parameters]),
        unfused=cost([each.unfused for each in reports]),
        fused=cost([each.fused for each in reports]),
        failures=list(dict.fromkeys(failure for each in reports for failure in each.failures)),
    )
