"""Tells whether two pieces of source code are the same, by their whole syntax trees.

Layout, comments, docstrings, annotations and the wording of assertions do not count, and neither
does the version of Python.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "ctx", "kind", "msg"}
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def fingerprint(folders: Sequence[Path], module: str, name: str) -> str | None:
    """Returns a hash of all the code that defines `name`, such as "RMSNorm.forward", in a module.

    `folders` are those of its top-level package. Returns None if there is no such code. The module
    is read and not imported.
    """
    relative = Path(*module.split(".")[1:])
    files = (f / p for f in folders for p in (relative / "__init__.py", Path(f"{relative}.py")))
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        return None
    found = list(_definitions(_parse(file.read_bytes()), name))
    return hashlib.sha256(_spell(found).encode()).hexdigest()[:16] if found else None


@functools.lru_cache(maxsize=8)
def _parse(source: bytes) -> ast.Module:
    return ast.parse(source)


def _definitions(scope: ast.AST, name: str) -> Iterator[ast.AST]:
    """Yields every definition, assignment and import of `name`, since a later one overrides."""
    first, _, rest = name.partition(".")
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _DEFINITIONS):
            if node.name == first:
                yield from _definitions(node, rest) if rest else [node]
        elif isinstance(node, ast.Assign):
            targets = [ast.unparse(target) for target in node.targets]
            if any(
                name == t or name.startswith(f"{t}.") or t.startswith(f"{name}.") for t in targets
            ):
                yield node
        elif isinstance(node, ast.alias):
            if (node.asname or node.name) == first:
                yield scope
        elif not isinstance(node, ast.expr):
            yield from _definitions(node, name)


def _spell(value: object) -> str:
    """Serializes a syntax tree. Unlike ast.dump's, the text is the same in every Python version."""
    if isinstance(value, list):
        return f"[{','.join(_spell(item) for item in value if not _is_docstring(item))}]"
    if not isinstance(value, ast.AST):
        return ascii(value)
    fields = (
        f"{field}={_spell(child)}"
        for field, child in ast.iter_fields(value)
        if field not in _IGNORED_FIELDS and child is not None and child != []
    )
    return f"{type(value).__name__}({','.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
