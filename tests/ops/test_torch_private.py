"""The private names of torch that the ops use are in one file, and the ops can do without them."""

import ast
import subprocess
import sys
from pathlib import Path

import megatron_kernels as mk

PACKAGE = Path(mk.__file__).parent


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node).partition("(")[0]]  # a call's arguments are not its path
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            first, *rest = name.split(".")
            private = any(part.startswith("_") and not part.startswith("__") for part in rest)
            if first in ("torch", "dist", "F") and private:
                yield f"{path.relative_to(PACKAGE)}: {name}"


def test_no_other_file_uses_one():
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "torch_private.py"]
    assert not [name for path in paths for name in private_names(path)]


# The names are hidden from our import only: a torch that renamed them would use the new ones.
WITHOUT_THEM = """
import operator
from unittest import mock

import torch


def attrgetter(path, real=operator.attrgetter):
    return real(path.replace("_", "_renamed_", 1) if "._" in f".{path}" else path)


with mock.patch.object(operator, "attrgetter", attrgetter):
    import megatron_kernels as mk
from megatron_kernels import torch_private
from megatron_kernels.checks import accuracy, cases, workloads

assert torch_private.dispatch_keys is None and not torch_private.has_shortcuts
with mk.use_backend("cuda-emulated"):
    for workload in (each for each in workloads.WORKLOADS.values() if not each.like):
        case = cases.Case(workload, (2, 3, 5, 37), workloads.Dtypes.all(torch.float32))
        for seed in range(2):
            findings = accuracy.check(case, torch.device("cpu"), seed)
            assert all(finding.passed for finding in findings), (case, findings)

tensors = [torch.full((4,), 2.0)]
torch_private.foreach_copy_(tensors, torch_private.foreach_mul(tensors, 3))
torch_private.foreach_mul_(tensors, 0.5)
assert torch_private.foreach_norm(tensors, 2, dtype=torch.float32)[0] == 6
"""


def test_the_ops_take_the_public_route_if_torch_renames_them():
    command = [sys.executable, "-c", WITHOUT_THEM]
    subprocess.run(command, cwd=PACKAGE.parent, check=True, timeout=900)
