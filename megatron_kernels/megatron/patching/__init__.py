"""The machinery of patching: what a patch is, its guards, and the hook into `import`."""

from megatron_kernels.megatron.forks import fork_on_path
from megatron_kernels.megatron.patching.guards import (
    Mismatch,
    contains,
    expect,
    expect_known,
    expect_parameters,
    watch,
)
from megatron_kernels.megatron.patching.patches import (
    ALL_KERNELS,
    Edit,
    Patch,
    StandIn,
    after_init,
    apply,
    is_first_rank,
    loader_for,
    record,
    replace,
    variant,
    warn,
    wrap,
)

__all__ = [
    "ALL_KERNELS",
    "Edit",
    "Mismatch",
    "Patch",
    "StandIn",
    "after_init",
    "apply",
    "contains",
    "expect",
    "expect_known",
    "expect_parameters",
    "fork_on_path",
    "is_first_rank",
    "loader_for",
    "record",
    "replace",
    "variant",
    "warn",
    "watch",
    "wrap",
]
