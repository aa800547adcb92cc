"""Two trainings side by side, against bounds that follow from the dtype."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch

from megatron_kernels.megatron.verify import gradients
from megatron_kernels.megatron.verify.training import Training

_FEWEST_ELEMENTS = 16  # fewer, as in a classifier's bias, can cancel to nothing but rounding
_KEPT = 10  # of the parameters


@dataclasses.dataclass(frozen=True)
class Bounds:
    """All are relative."""

    loss: float
    difference: float
    scale: float
    norm: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Bounds":
        # In fp32 the order of long sums counts for more than the spacing. TF32 has fp16's.
        spacing = max(torch.finfo(dtype).eps, 2**-14)
        if torch.get_float32_matmul_precision() != "highest":
            spacing = max(spacing, torch.finfo(torch.float16).eps)
        return cls(loss=2 * spacing, difference=16 * spacing, scale=1.5 * spacing, norm=4 * spacing)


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


@dataclasses.dataclass(frozen=True)
class Cost:
    step_ms: float
    peak_gib: float
    launches: int  # of our kernels


@dataclasses.dataclass(frozen=True)
class Report:
    """Of one rank, or of the job."""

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


def compare(fused: Training, unfused: Training, rank: int) -> Report:
    bounds = Bounds.of(fused.dtype)
    steps = list(filter(None, map(Pair.of, unfused.losses, fused.losses)))
    norm = Pair.of(unfused.gradient_norm, fused.gradient_norm)
    parameters = list(_parameters(fused, unfused, bounds, rank))
    beyond = sum(each.share_of_bound > 1 for each in parameters)
    overflows = not all(each.isfinite().all() for each in unfused.gradients.values())
    checks = {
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
    )


def _parameters(
    fused: Training, unfused: Training, bounds: Bounds, rank: int
) -> Iterator[Parameter]:
    for name, either in {**fused.gradients, **unfused.gradients}.items():
        if either.numel() < _FEWEST_ELEMENTS:
            continue
        ours, theirs = (
            run.gradients.get(name, torch.zeros_like(either)) for run in (fused, unfused)
        )
        gap = gradients.gap(ours, theirs) if ours.shape == theirs.shape else None
        difference, scale, noise = gap or (math.inf, 0.0, 0.0)
        scale_bound = bounds.scale + noise
        share = max(difference / bounds.difference, abs(scale) / scale_bound)
        yield Parameter(name, rank, difference, scale, scale_bound, share)


def _worst(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Each name once, on the rank where it is worst."""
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
        compared=sum(each.compared for each in reports),
        beyond_bound=sum(each.beyond_bound for each in reports),
        parameters=_worst([parameter for each in reports for parameter in each.parameters]),
        unfused=cost([each.unfused for each in reports]),
        fused=cost([each.fused for each in reports]),
        failures=list(dict.fromkeys(failure for each in reports for failure in each.failures)),
    )
