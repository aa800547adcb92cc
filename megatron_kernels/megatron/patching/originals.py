"""The fork's functions as they were on import, so that one that a script replaces is noticed.

A fingerprint is of the source file, and cannot see `transformer.bias_dropout_add = mine`.
"""

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_attributes: dict[Any, dict[str, object]] = {}  # of each module and class, our edits included
watched: dict[str, dict[str, None]] = {}  # for each patch, the "module:name"s that it skips


def remember(owner: ModuleType | type) -> None:
    """Takes note of a class, or of a module and the classes that it defines."""
    _attributes[owner] = dict(vars(owner))
    if isinstance(owner, ModuleType):
        for value in _attributes[owner].values():
            if isinstance(value, type) and value.__module__ == owner.__name__:
                remember(value)
    _lookups.cache_clear()


def remember_once(module: ModuleType) -> None:
    if module not in _attributes:
        remember(module)


def edit(owner: object, attribute: str, value: object) -> None:
    """Sets an attribute, which then counts as original."""
    setattr(owner, attribute, value)
    if isinstance(owner, ModuleType | type) and owner in _attributes:
        _attributes[owner][attribute] = value
    _lookups.cache_clear()


def watch(patch: str, code: list[str]) -> None:
    watched.setdefault(patch, {}).update(dict.fromkeys(code))
    _lookups.cache_clear()


def forget() -> None:
    for owner in list(_attributes):
        if getattr(owner, "__module__", owner.__name__).startswith("megatron."):
            del _attributes[owner]
    watched.clear()
    _lookups.cache_clear()


def attribute(owner: object, name: str) -> object:
    """Returns what a module or class had under this name on import, or None."""
    return _attributes[owner].get(name) if owner in _attributes else None


def is_original(function: object, module: str, name: str) -> bool:
    return function is not None and function is attribute(sys.modules.get(module), name)


def is_inner(function: object, module: ModuleType, name: str) -> bool:
    """Says whether this is the function that the module defines as, say, "Model.__init__.head"."""
    found = getattr(function, "__qualname__", "").replace(".<locals>", "")
    return found == name and getattr(function, "__globals__", None) is vars(module)


def replaced(patch: str) -> str | None:
    """Returns the name of some code that the patch skips, if a script has replaced it."""
    for namespace, name, value, code in _lookups(patch):
        if namespace[name] is not value:
            return code
    return None


@functools.cache
def _lookups(patch: str) -> list[tuple[Mapping[str, object], str, object, str]]:
    found: list[tuple[Mapping[str, object], str, object, str]] = []
    for code in watched.get(patch, ()):
        module, _, path = code.partition(":")
        name, _, method = path.partition(".")
        owner = sys.modules.get(module)
        places: list[tuple[object, str]] = [(owner, name)]
        if isinstance(cls := attribute(owner, name), type):
            places = [(cls, method)] if method else [*places, (cls, "forward"), (cls, "backward")]
        for place, each in places:
            if (value := attribute(place, each)) is not None:
                found.append((vars(place), each, value, f"{module}.{path}"))
    return found
