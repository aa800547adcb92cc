"""The speed that each kernel should reach on an H100 or H200, as docs/performance.md states it."""

from megatron_kernels.checks.workloads import Workload

BEHIND_A_PEER = 1.03  # the most that our time may be, over the best peer's
HOST_TIME = 1.5  # the most that a tiny call may take, over F.layer_norm's


def percent_of_limit(workload: Workload, cols: int) -> tuple[int, int] | None:
    """Returns the forward and backward targets in percent of the copy limit, or None."""
    if workload.op == "linear_cross_entropy":  # much of its time is in torch's matrix products
        return None
    if workload.op not in ("softmax", "layer_norm", "rms_norm"):
        return 85, 85
    if cols % 8 or cols > 16384:
        return 60, 60
    if workload.op != "softmax":
        return (95, 85) if cols <= 4096 else (95, 80)
    if workload.drops:
        return 80, 80
    if cols > 8192:
        return 85, 85
    return (92, 92) if workload.causal else (90, 95)
