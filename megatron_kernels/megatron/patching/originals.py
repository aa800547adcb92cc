"""The fork's functions as they were on import, so that one that a script replaces is noticed.

A fingerprint is of the source file, and cannot see `transformer.bias_dropout_add = mine`.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

# A namespace, a name in it, the value that it should have, and that code's name for messages.
_Lookup = tuple[Mapping[str, object], str, object, str]


class Originals:
    def __init__(self) -> None:
        self._attributes: dict[Any, dict[str, object]] = {}  # on import, plus our own edits
        self._watched: dict[str, dict[str, None]] = {}  # for each patch, its "module:name"s
        self._lookups: dict[str, list[_Lookup]] = {}
        self.vouched: set[type] = set()  # classes that count as known without a fingerprint
        self.studies: dict[Any, Any] = {}  # a cache of the checks that read source files
        self.vouch_for(torch.nn.Dropout)

    def remember(self, owner: ModuleType | type) -> None:
        """Takes note of a class, or of a module and the classes that it defines."""
        self._attributes[owner] = dict(vars(owner))
        if isinstance(owner, ModuleType):
            for value in self._attributes[owner].values():
                if isinstance(value, type) and value.__module__ == owner.__name__:
                    self.remember(value)
        self._lookups.clear()

    def vouch_for(self, cls: type) -> None:
        """Makes a class known that is not the fork's, and so has no fingerprint."""
        self.vouched.add(cls)
        self.remember(cls)

    def edit(self, owner: Any, name: str, value: object) -> Callable[[], None]:
        """Sets an attribute, which then counts as original. Returns a function that undoes that."""
        before = [vars(owner)[name]] if name in vars(owner) else []
        setattr(owner, name, value)
        if isinstance(owner, ModuleType | type) and owner in self._attributes:
            self._attributes[owner][name] = value
        self._lookups.clear()

        def undo() -> None:
            if vars(owner).get(name) is value:  # otherwise someone has wrapped it since
                setattr(owner, name, *before) if before else delattr(owner, name)

        return undo

    def watch(self, patch: str, code: list[str]) -> None:
        self._watched.setdefault(patch, {}).update(dict.fromkeys(code))
        self._lookups.clear()

    def attribute(self, owner: object, name: str) -> object:
        """Returns what a module or class had under this name on import, or None."""
        return self._attributes[owner].get(name) if owner in self._attributes else None

    def has(self, function: object, module: str, name: str) -> bool:
        """Says whether `function` is the one that the module had under this name on import."""
        return function is not None and function is self.attribute(sys.modules.get(module), name)

    def replaced(self, patch: str) -> str | None:
        """Returns the name of some code that the patch skips, if a script has replaced it."""
        if patch not in self._lookups:
            self._lookups[patch] = list(self._places(patch))
        for namespace, name, value, code in self._lookups[patch]:
            if namespace[name] is not value:
                return code
        return None

    def _places(self, patch: str) -> Iterator[_Lookup]:
        for code in self._watched.get(patch, ()):
            module, _, path = code.partition(":")
            name, _, method = path.partition(".")
            owner = sys.modules.get(module)
            places: list[tuple[object, str]] = [(owner, name)]
            if isinstance(cls := self.attribute(owner, name), type):
                passes = [(cls, "forward"), (cls, "backward")]
                places = [(cls, method)] if method else [*places, *passes]
            for place, each in places:
                if (value := self.attribute(place, each)) is not None:
                    yield vars(place), each, value, f"{module}.{path}"


def is_inner(function: object, module: ModuleType, name: str) -> bool:
    """Says whether this is the function that the module defines as, say, "Model.__init__.head"."""
    found = getattr(function, "__qualname__", "").replace(".<locals>", "")
    return found == name and getattr(function, "__globals__", None) is vars(module)
