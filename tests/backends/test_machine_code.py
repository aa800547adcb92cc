"""tools/kernel_resources.py passes today's kernels, and fails two slow ones that do not spill."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from toolchains import require

from megatron_kernels.backends import get_backend
from megatron_kernels.backends.base import CSRC
from megatron_kernels.checks import cases
from megatron_kernels.checks.workloads import WORKLOADS, Dtypes

pytestmark = pytest.mark.toolchain


@pytest.fixture
def faults(tmp_path, monkeypatch):
    """Of a backward kernel as it is, and with some text of one header replaced."""
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "tools")
    tool = importlib.import_module("kernel_resources")

    def check(name, arch, workload, cols, header, old, new):
        edited = Path(shutil.copytree(CSRC, tmp_path / "csrc"))
        (edited / header).write_text((CSRC / header).read_text().replace(old, new))
        backend = get_backend(name)
        (target,) = backend.build_targets([arch])
        case = cases.Case(WORKLOADS[workload], (1, 1, 1, cols), Dtypes.all(torch.bfloat16))
        _, request = cases.record([case], backend, target).requests
        recorded = json.loads(tool.RECORD.read_text())[arch]
        usages = [
            tool.measure(type(backend)(root), target, [request.spec]) for root in (CSRC, edited)
        ]
        return [tool.fault(request, usage, recorded) for (usage,) in usages]

    return check


def test_loads_that_are_awaited_one_by_one_fail(faults):
    require("nvcc")
    edit = ("cuda/vendor.cuh", "__syncwarp();", "")
    today, edited = faults("cuda", "sm_90", "causal_softmax_dropout", 8192, *edit)
    assert today == ""
    assert edited.startswith("waits after") and edited.endswith("of its row's 8 loads")


def test_a_few_bytes_of_lds_that_cost_a_block_fail(faults):
    require("hip")
    edit = ("common/column_sums.h", "union OnlySums", "struct OnlySums")
    today, edited = faults("hip", "gfx90a", "bias_dropout_add", 4096, *edit)
    assert today == ""
    assert edited.startswith("had 8 warps")
