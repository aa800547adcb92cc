"""The machinery of patching: what a patch is, its guards, and the hook into `import`."""

# ruff: noqa: F401
from ..forks import fork_on_path
from .guards import Mismatch, contains, expect, expect_known, script_contains, watch
from .patches import ALL_KERNELS, Edit, Patch, StandIn, record, replace, variant, warn, wrap
