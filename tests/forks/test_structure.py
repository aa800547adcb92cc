"""Which part of megatron/ may know of which."""

import ast
import graphlib
from pathlib import Path

import pytest

from megatron_kernels import megatron

ROOT, PREFIX = Path(megatron.__file__).parent, f"{megatron.__name__}."
FAMILIES = {"deepspeedai", "bigscience", "core"}
# Each folder, and the others that it may import.
MAY_IMPORT = {
    "patching": set(),
    "fused": {"patching"},
    "environment": {"patching"},
    "startup": {"patching", "environment"},
    "verify": {"patching", "environment", "startup"},
    "legacy": {"patching", "environment", "startup", "fused"},
    "core": {"patching", "environment", "startup", "fused"},
    "deepspeedai": {"patching", "environment", "startup", "fused", "legacy"},
    "bigscience": {"patching", "environment", "startup", "fused", "legacy"},
}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in ROOT.glob("*/*.py")
}


def imported_by(file):
    """Yields the files of megatron/ that a file imports, named as in SOURCES."""
    for node in ast.walk(SOURCES[file]):
        names = [alias.name for alias in getattr(node, "names", ()) if isinstance(alias, ast.alias)]
        if isinstance(node, ast.ImportFrom):
            base = [f"{PREFIX}{file.partition('.')[0]}"] * node.level + [node.module]
            names = [".".join([*filter(None, base), name]) for name in names]
        for name in (name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)):
            folder, _, rest = name.partition(".")
            named = f"{folder}.{rest.partition('.')[0]}"
            yield named if named in SOURCES else f"{folder}.__init__"


def test_the_files_of_megatron_have_no_import_circle():
    graph = {file: set(imported_by(file)) for file in SOURCES}
    assert "patching.session" in graph["patching.__init__"] & graph["startup.summary"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("folder", sorted({file.partition(".")[0] for file in SOURCES}))
def test_a_folder_imports_only_what_lies_below_it_and_shared_code_knows_no_family(folder):
    for file in (file for file in SOURCES if file.startswith(f"{folder}.")):
        used = {name.partition(".")[0] for name in imported_by(file)}
        assert used <= {folder, *MAY_IMPORT[folder]}, file
        assert folder in FAMILIES or "forks.family()" not in ast.unparse(SOURCES[file]), file


def test_the_shared_fusions_name_no_module_of_a_fork():
    assert not [path for path in ROOT.glob("fused/*.py") if '"megatron.' in path.read_text()]
