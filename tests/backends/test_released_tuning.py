"""Whatever the tables gain, the tuning files of the first release keep their effect.

released_tuning.json has every key and winner that the first release could write. It never changes.

- kernels: by workload, dtypes and parity of the width, how the keys of both passes start
- reaches: by vendor, table and kind of row, how those keys end, each with an index into `names`
- names: the schedules that the tuner chose from, the default first
"""

import json
from pathlib import Path

import pytest

from megatron_kernels.backends import get_backend, schedules, tuning
from megatron_kernels.backends.sycl import intel_target
from megatron_kernels.checks import cases
from megatron_kernels.checks.workloads import WORKLOADS

RELEASED = json.loads(Path(__file__).with_name("released_tuning.json").read_text())
TARGETS = {
    "cuda": get_backend("cuda").build_targets(["9.0"])[0],
    "hip": get_backend("hip").build_targets(["gfx90a"])[0],
    "sycl": intel_target("pvc", 16),
}


def entries(vendor, kernel):
    """The names that could be stored for a kernel, by reach."""
    label, table = kernel.split("/")
    kind = "ragged" if "ragged" in label else "fp32" if "fp32" in label else "aligned"
    reaches = RELEASED["reaches"][vendor][f"{table} {kind}"]
    return {reach: RELEASED["names"][index].split() for reach, index in reaches.items()}


def released_cases(target):
    """Each with its two kernels. bf16 and fp32 reach every entry, and the other mixes two."""
    for workload in WORKLOADS.values():
        for mix in cases.mixes(workload, cases.DTYPES):
            for cols in schedules.widths(target):
                case = cases.Case(workload, (1, 1, 1, cols), mix)
                key = f"{workload.name} {case.dtype_name} {'odd' if cols % 2 else 'even'}"
                wanted = case.dtype_name in ("bf16", "fp32") or cols in (2048, 3063)
                if wanted and key in RELEASED["kernels"]:
                    yield key, case, RELEASED["kernels"][key].split()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TARGETS)
def test_every_released_winner_still_serves_its_widths(name, tmp_path, monkeypatch):
    backend, target = get_backend(name), TARGETS[name]
    winners = {
        f"{kernel}/{reach}": names[-1]
        for kernel in " ".join(RELEASED["kernels"].values()).split()
        for reach, names in entries(target.vendor, kernel).items()
    }
    identity = {"format": 1, "backend": name, "arch": target.arch, "lanes": target.lanes}
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path))
    path = tuning.path_for(backend, target)
    path.parent.mkdir()
    path.write_text(json.dumps({**identity, "schedules": winners}))

    seen = set()
    for key, case, kernels in released_cases(target):
        seen.add(key)
        cols = case.shape[-1]
        span = cols + 7 * (cols % 2)
        requests = cases.record([case], backend, target).requests
        for kernel, request in zip(kernels, requests, strict=True):
            by_reach = entries(target.vendor, kernel)
            names = next(n for reach, n in by_reach.items() if reach == "any" or span <= int(reach))
            assert request.spec.label == f"{kernel.split('/')[0]}-{names[-1]}", case
            assert set(names) <= set(map(str, request.schedules)), case
    assert seen == set(RELEASED["kernels"])
