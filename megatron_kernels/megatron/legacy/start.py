"""The fork's start: skips its build of kernels, and its limits on the softmax's shape."""

import builtins
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

from megatron_kernels.megatron.environment import launch
from megatron_kernels.megatron.patching import Patch, Plan, Session
from megatron_kernels.megatron.startup import summary

_ABORT = "abort_on_unmet_fused_kernel_constraints"


def _print_unless_obsolete(*values: Any, **options: Any) -> None:
    if not any(summary.OBSOLETE_WARNING in str(value) for value in values):
        builtins.print(*values, **options)


def _plan_no_limits(plan: Plan, initialize: ModuleType) -> None:
    """Keeps the fork from warning or exiting over shape limits that our softmax does not have."""

    def compile_dependencies(session: Session, original: Callable[[], None]) -> None:
        args = initialize.get_args()
        if not (session.holds("sdpa") or (session.holds("softmax") and args.masked_softmax_fusion)):
            return original()
        no_exit = mock.patch.object(args, _ABORT, False, create=True)
        with no_exit, mock.patch.object(initialize, "print", _print_unless_obsolete):
            original()

    plan.forward(initialize, "_compile_dependencies", compile_dependencies)


PATCHES = (
    Patch.wrapping("build", "megatron.fused_kernels", "load", lambda *_: None),
    Patch.wrapping("launcher", "megatron.arguments", "parse_args", launch.parse_in_job),
    Patch("startup", "megatron.training", summary.plan),
    Patch("startup", "megatron.initialize", _plan_no_limits),
    Patch("startup", "megatron", summary.warn_if_unknown),
)
