"""One entry for each way of calling an op. `test`, `bench` and `build` all work from this list."""

from megatron_kernels.checks.workloads import experts, layers, losses, rotary
from megatron_kernels.checks.workloads.base import Dtypes, Inputs, Maker, Workload

__all__ = ["OPS", "WORKLOADS", "Dtypes", "Inputs", "Maker", "Workload"]

WORKLOADS = {
    workload.name: workload
    for workload in (*layers.WORKLOADS, *losses.WORKLOADS, *rotary.WORKLOADS, *experts.WORKLOADS)
}
OPS = tuple(dict.fromkeys(workload.op for workload in WORKLOADS.values()))
