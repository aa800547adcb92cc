"""The ops, one file a family. docs/architecture.md says how to add one."""

from megatron_kernels.ops.kernel import launch_counts
from megatron_kernels.ops.prebuild import prebuilding

__all__ = ["launch_counts", "prebuilding"]
