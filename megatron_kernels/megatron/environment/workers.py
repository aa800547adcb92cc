"""DataLoader workers that are spawned: they start with no patches and no Megatron arguments."""

import argparse
import enum
import sys
from collections.abc import Callable
from multiprocessing import spawn
from types import ModuleType
from typing import Any

from megatron_kernels.megatron.patching import Options, Patch, Plan, Session, contains


class _Inheritance:
    """Installs the parent's patches and arguments when a spawned process unpickles it.

    That happens before the process imports the script.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def __reduce__(self) -> tuple[Any, ...]:
        args = getattr(sys.modules.get("megatron.global_vars"), "_GLOBAL_ARGS", None)
        values = args and {name: value for name, value in vars(args).items() if _is_plain(value)}
        return _inherit, (self._session.restart, self._session.options, values)


def _is_plain(value: object) -> bool:
    """Returns whether a value unpickles without a GPU or Megatron.

    The worker cannot import Megatron yet.
    """
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    return isinstance(value, str | int | float | None) and not isinstance(value, enum.Enum)


def _inherit(start: Callable[..., Session], options: Options, args: dict[str, Any] | None) -> None:
    start(options).worker_arguments = args


def _prepare(session: Session, theirs: Callable[[str], Any], name: str) -> dict[str, Any]:
    return {**theirs(name), "megatron_kernels": _Inheritance(session)}


def _plan_arguments(plan: Plan, global_vars: ModuleType) -> None:
    if (args := plan.session.worker_arguments) is not None:
        plan.replace(global_vars, "_GLOBAL_ARGS", argparse.Namespace(**args))


def _plan_unpickling(plan: Plan, indexed_dataset: ModuleType) -> None:
    dataset = indexed_dataset.MMapIndexedDataset
    if contains(dataset, "_do_init(state)", "_do_init(self, path, skip_warmup)"):
        plan.set(dataset, "__setstate__", lambda self, path: self._do_init(path, True))


PATCHES = (
    Patch.forwarding("spawn-workers", spawn.__name__, "get_preparation_data", _prepare),
    Patch("spawn-workers", "megatron.global_vars", _plan_arguments),
    Patch("spawn-workers", "megatron.data.indexed_dataset", _plan_unpickling),
)
