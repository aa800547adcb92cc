"""A case is a workload at one shape and dtype. The commands use these lists of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.backends import Backend, Target, schedules
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes, Inputs, Maker, Workload
from megatron_kernels.runtime import prebuild
from megatron_kernels.runtime.kernel import DTYPE_NAMES, Instance, Problem

DTYPES = tuple(DTYPE_NAMES)
_BF16, _FP16, _FP32 = DTYPES
_MANY_ELEMENTS = 2**24  # for a reference in fp64 on the CPU


class Case(NamedTuple):
    workload: Workload
    shape: tuple[int, ...]
    dtypes: Dtypes

    @property
    def dtype_name(self) -> str:
        same = len(set(self.dtypes)) == 1
        return "/".join(DTYPE_NAMES[dtype] for dtype in self.dtypes[: 1 if same else None])

    @property
    def shape_name(self) -> str:
        return "x".join(map(str, self.shape))

    def __str__(self) -> str:
        return f"{self.workload.name} {self.dtype_name} {self.shape_name}"

    def maker(self, device: torch.device, seed: int = 0) -> Maker:
        return Maker(self.shape, self.dtypes, device, seed)

    def forward(self, inputs: Inputs) -> tuple[Tensor, ...]:
        return as_tuple(self.workload.fused(self.dtypes, **inputs))


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def trainable(inputs: Inputs) -> Inputs:
    return {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}


def record(
    cases: Iterable[Case], backend: Backend, target: Target, *, backward: bool = True
) -> prebuild.Recording:
    """Records the kernels that these cases would launch, without needing a device."""
    with prebuild.recording(backend, target) as recorded, torch.enable_grad():
        for case in cases:
            one_row = case._replace(shape=(1, 1, 1, case.shape[-1]))
            inputs = case.workload.inputs(one_row.maker(torch.device("cpu")))
            outputs = case.forward(inputs)
            if backward:
                torch.autograd.grad(outputs, list(trainable(inputs).values()), outputs)
    return recorded


def filling(case: Case, backend: Backend, device: torch.device) -> Case:
    """Returns the case, enlarged to overfill the device if one of its kernels sums columns.

    With fewer rows, no block would loop over rows, prefetch one, or add one to its sums.
    """
    if not backend.compiled:
        return case
    batch, heads, rows, cols = case.shape
    requests = record([case], backend, backend.target(device)).requests
    problems = [Problem.parse(request.spec.problem) for request in requests]
    for problem in (problem for problem in problems if problem.sums):
        at_once = Instance(backend, device, problem).resident_rows(cols)
        whole_trips = 2 if 2 * at_once * cols <= _MANY_ELEMENTS else 1
        rows = max(rows, whole_trips * at_once // (batch * heads) + 3)  # and part of another trip
    return case._replace(shape=(batch, heads, rows, cols))


def mixes(workload: Workload, dtypes: Sequence[torch.dtype]) -> list[Dtypes]:
    """Returns `training_mixes` and, if `dtypes` has fp32, every mix of fp32 with another dtype.

    Autocast, and the forks' options for fp32, can widen any tensor of a call and leave the rest.
    """
    found = training_mixes(workload, dtypes)
    if _FP32 in dtypes:
        for half in dtypes:
            for x, parameters, other in itertools.product([half, _FP32], repeat=3):
                parameters = parameters if "parameters" in workload.mixes else x
                found.append(Dtypes(x, parameters, other if "other" in workload.mixes else x))
    return list(dict.fromkeys(found))


def training_mixes(workload: Workload, dtypes: Sequence[torch.dtype]) -> list[Dtypes]:
    """Returns each dtype alone, and the common mixes: fp32 parameters, and an fp32 residual."""
    found = [Dtypes.all(dtype) for dtype in dtypes]
    for half in (dtype for dtype in dtypes if dtype != _FP32):
        if "parameters" in workload.mixes:
            found.append(Dtypes(half, _FP32, half))
        if "other" in workload.mixes and _FP32 in dtypes:
            found.append(Dtypes(half, half, _FP32) if workload.drops else Dtypes(_FP32, half, half))
    return found


def every_kernel(
    workloads: Iterable[Workload],
    dtypes: Sequence[torch.dtype],
    target: Target,
    widths: Sequence[int] = (),
) -> Iterator[Case]:
    """Yields cases that reach every schedule of each workload, or only those of `widths`."""
    for workload in workloads:
        for mix in mixes(workload, dtypes):
            for cols in widths or schedules.widths(target):
                if cols >= workload.least_width:
                    yield Case(workload, (2, 2, 3, cols), mix)


def self_test(workloads: Iterable[Workload] = WORKLOADS.values(), *, quick: bool) -> list[Case]:
    """Returns one bf16 case of each workload and, unless `quick`, three more.

    Those have an odd width in fp16, fp32, and a streamed width. `filling` sizes them for a device.
    """
    cases = []
    for workload in workloads:
        cases.append(Case(workload, (2, 2, 9, workload.model_width), Dtypes.all(_BF16)))
        if not quick:
            cases.append(Case(workload, (2, 3, 37, 37), Dtypes.all(_FP16)))
            cases.append(Case(workload, (2, 2, 5, 8192), Dtypes.all(_FP32)))
            cases.append(Case(workload, (1, 2, 5, 40001), training_mixes(workload, [_BF16])[-1]))
    return cases
