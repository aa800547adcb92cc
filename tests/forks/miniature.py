"""Sets up the miniature Megatron in mini/, and trains it through `megatron-kernels run`."""

import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from distributed import launching
from forks.training import Result, with_softmax

from megatron_kernels.megatron.patching import guards
from megatron_kernels.megatron.patching.fingerprints import fingerprint

SOURCES = Path(__file__).with_name("mini")
DIALECTS = {"deepspeedai": "core/tensor_parallel", "bigscience": "mpu"}  # where that code goes
BACKEND = "cuda-emulated"


@dataclass
class Trained(Result):
    @property
    def tensors(self):
        """The last step's loss and gradients, and the loss of an evaluation."""
        return self.ranks[-1]["results"]

    def launches(self, kernel):
        return self.ranks[0]["launches"].get((BACKEND, kernel), 0)

    @property
    def kernels(self):
        assert {backend for backend, _ in self.ranks[0]["launches"]} <= {BACKEND}
        return {kernel for _, kernel in self.ranks[0]["launches"]}


class Miniature:
    def __init__(self, dialect, folder):
        self.folder = folder
        for part in ("common", dialect):
            shutil.copytree(SOURCES / part, folder, dirs_exist_ok=True)
        shutil.copytree(SOURCES / "tensor_parallel", folder / "megatron" / DIALECTS[dialect])
        shutil.copy(SOURCES.with_name("meddling.py"), folder)
        found = {key: fingerprint([folder / "megatron"], *key.split(":")) for key in guards.known}
        (folder / "known.json").write_text(json.dumps({k: v for k, v in found.items() if v}))

    def edit(self, file, old, new):
        """As a user would, after the code has become known."""
        path = self.folder / "megatron" / file
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))

    def words(self, arguments="", options="", script="pretrain_gpt.py"):
        """What follows `run`, `verify` or `build --run`."""
        return [*with_softmax(options), self.folder / script, *arguments.split()]

    def train(self, arguments="", options="", ranks=1, script="pretrain_gpt.py", **environment):
        records = Path(tempfile.mkdtemp(dir=self.folder))
        command = launching.launcher("forked" if ranks > 1 else None, ranks)
        command += ["megatron_kernels", "run", *self.words(arguments, options, script)]
        settings = {"MEGATRON_KERNELS_BACKEND": BACKEND, "CUDA_VISIBLE_DEVICES": "", **environment}
        done = launching.run(command, MINI_RECORD=records, **settings)
        found = [torch.load(path, weights_only=False) for path in sorted(records.iterdir())]
        return Trained(done.stdout, done.stderr, found)


def largest_error(ours, theirs):
    """Over the loss and each gradient on each rank, relative to that tensor's size."""
    errors = []
    for mine, other in zip(ours.ranks, theirs.ranks, strict=True):
        assert mine["results"].keys() == other["results"].keys()
        for name, truth in other["results"].items():
            errors.append(torch.dist(mine["results"][name].float(), truth.float()) / truth.norm())
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
