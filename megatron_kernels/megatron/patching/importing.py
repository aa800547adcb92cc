"""Hooks into `import`: act on a module as soon as it has run, or supply one that is missing."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_SUPPLIED = "supplied by megatron_kernels"


class Finder(MetaPathFinder):
    """An import hook that acts on the modules it is given, and leaves every other name alone.

    With `is_last`, it stays behind all other Finders in `sys.meta_path`, even later ones.
    """

    def __init__(self, owner: object = None, *, is_last: bool = False) -> None:
        self.owner, self._is_last = owner, is_last
        self.after_import: dict[str, Callable[[ModuleType], None]] = {}
        # Each is told whether a real module exists, and returns our loader, or None to supply none.
        self.suppliers: dict[str, Callable[[bool], Loader | None]] = {}

    def __enter__(self) -> "Finder":
        sys.meta_path.insert(sys.meta_path.index(PathFinder) * self._is_last, self)  # type: ignore[arg-type]
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.after_import and name not in self.suppliers:
            return None
        # Two Finders that asked each other would recurse, so each skips those ahead of it.
        earlier = sys.meta_path[: sys.meta_path.index(self) + 1]
        skipped = [f for f in earlier if isinstance(f, Finder)]
        others = [f for f in sys.meta_path if f not in skipped and hasattr(f, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if name in self.suppliers:
            # A bare folder of that name, such as apex's sources beside the script, is no module.
            loader = self.suppliers[name](spec is not None and spec.origin is not None)
            if loader is not None:
                return ModuleSpec(name, loader, origin=_SUPPLIED, is_package=True)
        if spec is not None and spec.loader is not None and name in self.after_import:
            spec.loader = _NotifyingLoader(spec.loader, self.after_import[name])
        return spec


class SupplyingLoader(Loader):
    def __init__(self, contents: Callable[[], Mapping[str, object]]) -> None:
        self._contents = contents

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._contents())


class _NotifyingLoader(Loader):
    def __init__(self, loader: Loader, notify: Callable[[ModuleType], None]) -> None:
        self._loader, self._notify = loader, notify

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._notify(module)


def is_supplied(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec is not None and spec.origin == _SUPPLIED


def exists(name: str) -> bool:
    """Whether a top-level module could be imported."""
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None
