"""The ops, one file a family. docs/architecture.md says how to add one."""

from megatron_kernels.runtime.kernel import launch_counts
from megatron_kernels.runtime.prebuild import prebuilding

__all__ = ["launch_counts", "prebuilding"]
