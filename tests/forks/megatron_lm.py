"""Trains a tiny model in Megatron-LM, through `megatron-kernels run` or without this package."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from distributed import launching
from forks.training import COMPILED, MODEL, ON_GPU, Result, with_softmax

from tools.fork_workspace import Workspace

LLAMA = (
    "--swiglu --normalization=RMSNorm --position-embedding-type=rope --disable-bias-linear "
    "--group-query-attention --num-query-groups=2"
)
FASTEST = "--attention=sdpa --enable=linear-cross-entropy"
# What Megatron-LM needs in order to start with no apex, no Transformer Engine and no patch of ours.
BY_ITSELF = (
    "--transformer-impl=local --no-rope-fusion --no-persist-layer-norm "
    "--no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-dropout-fusion"
)
_HERE = Path(__file__).parent


class MegatronLM:
    def __init__(self, source, copy, scratch):
        """`source` is a checkout, or a folder that the megatron-core package was installed to."""
        self.folder, self.scratch = copy, scratch
        if not (copy / "megatron").exists():
            copy.mkdir(exist_ok=True)
            if (source / "pretrain_gpt.py").is_file():
                Workspace.create(source, copy)
            else:
                (copy / "megatron").symlink_to(source / "megatron")
        if not (source / "pretrain_gpt.py").is_file():
            shutil.copy(_HERE / "pretrain_tiny.py", copy / "pretrain_gpt.py")
        for script in ("observed", "cuda_on_cpu", "planting", "many_jobs", "gpt_formula"):
            shutil.copy(_HERE / f"{script}.py", copy)

    def train(
        self,
        arguments="",
        *,
        options="",
        command="run",
        steps=6,
        ranks=1,
        status=0,
        beside=(),
        **environment,
    ):
        """With `command=None`, only the patches are applied without which it cannot start.

        `beside` lists folders with more packages, such as apex.
        """
        if ON_GPU and ranks > torch.cuda.device_count():
            pytest.skip(f"needs {ranks} GPUs")
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        words = launching.launcher("forked" if ranks > 1 else None, ranks)
        if command is None:
            command, options = "run", f"--disable={_all_but_the_build()}"
            arguments = arguments if beside else f"{BY_ITSELF} {arguments}"
        if beside:
            environment["PYTHONPATH"] = ":".join(map(str, (launching.ROOT, *beside)))
        words += ["megatron_kernels", command, *with_softmax(options), "observed.py"]
        words += MODEL.split()
        words += [*Workspace(self.folder).data_arguments, f"--train-iters={steps}"]
        words += ["--max-position-embeddings=64", *arguments.split()]
        words += [] if ON_GPU else ["--distributed-backend=gloo"]
        variables = launching.environment(
            OBSERVED_SCRIPT="many_jobs.py" if "JOBS" in environment else "pretrain_gpt.py",
            OBSERVED_PRETEND="",
            OBSERVED_FOLDER=folder,
            **{"MEGATRON_KERNELS_BACKEND": COMPILED, "CUDA_DEVICE_MAX_CONNECTIONS": 1}
            | environment,
        )
        done = launching.finish(launching.start(words, variables, self.folder), timeout=1200)
        assert done.returncode == status, f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
        records = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        return Result(done.stdout, done.stderr, records)

    def train_many(self, jobs, arguments="", **options):
        """Returns a result for each job, which is its arguments and those that it should obey."""
        done = self.train(arguments, JOBS=json.dumps(jobs), **options)
        outputs, errors = (text.split("\f")[:-1] for text in (done.output, done.errors))
        seen = (json.loads(output.splitlines()[-1]) for output in outputs)
        return [Result(*texts, [each]) for *texts, each in zip(outputs, errors, seen, strict=True)]


def _all_but_the_build():
    from megatron_kernels.megatron import NAMES

    needed = ("build", "dataset-helper", "launcher", "adam-resume")  # to start, and to load
    return ",".join(name for name in NAMES if name not in needed)


def run_script(name, source, *arguments, backend=COMPILED):
    """Runs a script beside this file on a megatron-core; None is the one that is installed."""
    paths = ":".join(map(str, filter(None, (launching.ROOT, source))))
    command = [sys.executable, _HERE / name, *arguments]
    return launching.run(command, PYTHONPATH=paths, MEGATRON_KERNELS_BACKEND=backend)
