"""A mock of a few lines of a fork, imported in the test's own process with some patches."""

import contextlib
import importlib
import sys
import textwrap
from functools import partial

from megatron_kernels.megatron import PATCHES
from megatron_kernels.megatron.patching import Options, Patch, Plan, Session, importing, patches

MOCKED = ("megatron", "apex", "amp_C", "deepspeed", "intel_extension_for_pytorch")


class Mock:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.session = Session(Options())
        self.write({"megatron/__init__.py": "", "megatron/fused_kernels/__init__.py": ""})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def load(self, patch_names, module, source=None):
        if source is not None:
            self.write({f"{module.replace('.', '/')}.py": source})
        self.patches = [patch for patch in PATCHES if patch.name in patch_names.split()]
        finder = importing.Finder()
        for patch in self.patches:
            if isinstance(patch, Patch):
                finder.after_import[patch.module] = self.apply
            else:
                supply = partial(patches.loader_for, self.session, self.patches, patch)
                finder.suppliers[patch.module] = supply
        self.monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
        if module in sys.modules:
            self.apply(sys.modules[module])
        return importlib.import_module(module)

    def apply(self, module):
        for patch in self.patches:
            if isinstance(patch, Patch) and patch.module == module.__name__:
                patch.plan(plan := Plan(self.session, patch.name), module)
                for edit in plan.edits:
                    self.monkeypatch.setattr(*edit, raising=False)


@contextlib.contextmanager
def mock_fork(tmp_path, monkeypatch):
    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] in MOCKED]
        return {name: sys.modules.pop(name) for name in names}

    real = take_out()
    monkeypatch.syspath_prepend(tmp_path)
    yield Mock(tmp_path, monkeypatch)
    take_out()
    sys.modules.update(real)
