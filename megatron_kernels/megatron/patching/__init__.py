"""The machinery of patching: what a patch is, its guards, the hook into `import`, the session."""

# ruff: noqa: F401
from .guards import Mismatch, contains, expect, script_contains
from .job import Job, is_a
from .patches import Function, Fusion, Patch, Plan, StandIn, variant, wrap
from .session import Options, Session
