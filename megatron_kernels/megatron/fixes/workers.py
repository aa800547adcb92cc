"""DataLoader workers that are spawned: they start with no patches and no Megatron arguments."""

import argparse
import enum
import sys
from collections.abc import Callable
from multiprocessing import spawn
from types import ModuleType
from typing import Any

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch

_inherited_args: dict[str, Any] | None = None


class _Inheritance:
    """Installs the parent's patches and arguments when a spawned process unpickles it.

    That happens before the process imports the script.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        args = getattr(sys.modules.get("megatron.global_vars"), "_GLOBAL_ARGS", None)
        values = args and {name: value for name, value in vars(args).items() if _is_plain(value)}
        return _inherit, (patching.record.disabled, patching.record.enabled, values)


def _is_plain(value: object) -> bool:
    """Returns whether a value unpickles without a GPU or Megatron.

    The worker cannot import Megatron yet.
    """
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    return isinstance(value, str | int | float | None) and not isinstance(value, enum.Enum)


def _inherit(disabled: set[str], enabled: set[str], args: dict[str, Any] | None) -> None:
    from megatron_kernels.megatron import install

    global _inherited_args
    _inherited_args = args
    patching.record.in_worker = args is not None
    install(disable=disabled, enable=enabled)


def _prepare(theirs: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
    return {**theirs(name), "megatron_kernels": _Inheritance()}


def _plan_arguments(global_vars: ModuleType) -> list[Edit]:
    if _inherited_args is None:
        return []
    return [patching.replace(global_vars, "_GLOBAL_ARGS", argparse.Namespace(**_inherited_args))]


def _plan_unpickling(indexed_dataset: ModuleType) -> list[Edit]:
    dataset = indexed_dataset.MMapIndexedDataset
    if not patching.contains(dataset, "_do_init(state)", "_do_init(self, path, skip_warmup)"):
        return []
    return [Edit(dataset, "__setstate__", lambda self, path: self._do_init(path, True))]


PATCHES = (
    Patch.wrapping(
        "spawn-workers", spawn.__name__, "get_preparation_data", _prepare, where="anywhere"
    ),
    Patch("spawn-workers", "megatron.global_vars", _plan_arguments),
    Patch("spawn-workers", "megatron.data.indexed_dataset", _plan_unpickling),
)
