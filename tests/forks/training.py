"""Trains a tiny GPT in a real fork, through `megatron-kernels run`."""

import importlib.util
import json
import os
import re
import shutil
import struct
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import toolchains
import torch
from distributed import launching

from megatron_kernels import backends
from tools.fork_workspace import Workspace

ON_GPU = torch.cuda.is_available()
COMPILED = backends.backend_for("cuda").name if ON_GPU else "cuda-emulated"
MODEL = (
    "--num-layers=2 --hidden-size=64 --num-attention-heads=4 "
    "--seq-length=48 --micro-batch-size=2 --global-batch-size=4 --lr=3e-3 "
    "--lr-decay-style=constant --lr-decay-iters=1000 --split=98,2,0 --eval-iters=1 "
    "--eval-interval=1000 --log-interval=1 "
    "--num-workers=0 --attention-dropout=0 --hidden-dropout=0 --init-method-std=0.05"
)
GPT_KERNELS = {
    f"{op}_{direction}"
    for op in ("softmax", "norm", "activation", "dropout_add", "dropout_add_norm", "cross_entropy")
    for direction in ("forward", "backward")
}
# With these and `--disable kernels`, the fork computes everything with its own torch code.
# Its TorchScript dropout is left out too: that draws random numbers even at a rate of 0.
UNFUSED = ["--no-masked-softmax-fusion", "--no-bias-dropout-fusion"]
SENTENCES = "--data-path=sentences --vocab-file=pieces.txt --tokenizer-type=BertWordPieceLowerCase"
ALCF_SCRIPT = "pretrain_gpt_alcf.py"
_MPI_ON_LOOPBACK = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def with_softmax(options):
    """Most tests are of our softmax, which plain `run` (`--attention=auto`) would seldom reach."""
    return [*options.split(), *["--attention=softmax"] * ("--attention" not in options)]


@dataclass
class Result:
    output: str
    errors: str
    ranks: list

    @property
    def losses(self):
        return self._logged("lm.loss")

    @property
    def gradient_norms(self):
        return self._logged("grad.norm")

    @property
    def validation_loss(self):
        return float(re.findall(r"lm loss value[:=] ?([\d.E+-]+)", self.output)[-1])

    def _logged(self, name):
        pattern = rf"iteration[ =]+\d+/.*?\| {name}(?:: |=)(\S+)"
        return torch.tensor([float(x) for x in re.findall(pattern, self.output)]).double()

    def summary(self, label):
        """What the summary lists after a label."""
        block = self.output.partition("megatron-kernels:\n")[2].replace("\n" + " " * 12, " ")
        return ", ".join(re.findall(rf"^  {label} +(.*)", block, re.M)).split(", ")

    def launches(self, kernel):
        return sum(count for _, name, count in self.ranks[0]["launches"] if name == kernel)

    @property
    def kernels(self):
        """Launched on any rank, all of which must have used the compiled backend.

        "rotary" stands for either of its kernels.
        """
        launches = [each for rank in self.ranks for each in rank["launches"]]
        assert all(rank["launches"] for rank in self.ranks)
        assert {backend for backend, _, _ in launches} == {COMPILED}
        names = {kernel for _, kernel, _ in launches}
        return names | ({"rotary"} if "rotary_qk" in names else set())


def _write_other_formats(folder):
    """The same text as argonne-lcf's list of corpora, and as short sentences for BERT and T5."""
    (folder / "corpora.txt").write_text("1.0 text_text_document reference\n")
    words = ["[PAD]", *(f"w{i}" for i in range(1, 128)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "pieces.txt").write_text("\n".join(words))
    shutil.copy(folder / "text_text_document.bin", folder / "sentences.bin")
    # The index: 18 bytes, two counts, each entry's length and address, and where documents start.
    index = (folder / "text_text_document.idx").read_bytes()
    (count,) = struct.unpack_from("<Q", index, 18)
    lengths = np.frombuffer(index, np.int32, count, 34)
    starts = np.array([*range(0, count, 4), count], np.int64)
    parts = index[:26], struct.pack("<Q", len(starts)), np.minimum(lengths, lengths % 13 + 3)
    addresses = index[34 + 4 * count : 34 + 12 * count]
    (folder / "sentences.idx").write_bytes(b"".join([*parts, addresses, starts]))


class Fork:
    def __init__(self, checkout, copy, scratch):
        self.checkout, self.scratch = checkout, scratch
        self.is_argonne = (checkout / ALCF_SCRIPT).is_file()
        if self.is_argonne:
            for package in ("ezpz", "mpi4py", "tensorboard", "wandb"):
                if importlib.util.find_spec(package) is None:
                    pytest.skip(f"argonne-lcf's fork needs {package}")
        self.workspace, origin = Workspace(copy), copy / "copied-from"
        if not origin.is_file() or origin.read_text() != str(checkout):
            shutil.rmtree(copy, ignore_errors=True)
            copy.mkdir()
            Workspace.create(checkout, copy, self._environment())
            origin.write_text(str(checkout))
        _write_other_formats(copy)
        for script in (
            "observed.py",
            "generate_with_cache.py",
            "planting.py",
            "meddling.py",
            "recording.py",
        ):
            shutil.copy(Path(__file__).with_name(script), copy)

    def _environment(self, released=None, **extra):
        """`released` is a checkout of that version, to run in place of this one."""
        extra.update({"OBSERVED_RELEASED": 1} if released else {})
        paths = [released or launching.ROOT, os.environ.get("PYTHONPATH")]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        variables.update(CUDA_DEVICE_MAX_CONNECTIONS=1, WANDB_MODE="disabled", NO_COLOR=1)
        if self.is_argonne:
            library = toolchains.require("mpich").parents[1] / "lib/libmpi.so"
            variables.update(MPI4PY_LIBMPI=library, **_MPI_ON_LOOPBACK)
        return launching.environment(**{**variables, **extra})

    def train(
        self,
        arguments="",
        *,
        fused=True,
        options="",
        steps=8,
        dtype="bf16",
        ranks=1,
        launcher=None,
        zero=0,
        config=None,  # entries to add to DeepSpeed's
        backend=COMPILED,
        script=None,
        observed=True,
        deepspeed=True,
        pretend="",
        command="run",
        module=None,  # started in place of `megatron_kernels run`
        status=0,
        **environment,
    ):
        if ON_GPU and ranks > torch.cuda.device_count():
            pytest.skip(f"needs {ranks} GPUs")
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        script = script or (ALCF_SCRIPT if self.is_argonne else "pretrain_gpt.py")
        settings = {
            "train_batch_size": 4,
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": zero},
            "bf16": {"enabled": dtype == "bf16"},
            "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 8},
        }
        (folder / "config.json").write_text(json.dumps({**settings, **(config or {})}))
        usual = "mpich" if self.is_argonne else "forked"  # ezpz counts the ranks through MPI
        words = launching.launcher(launcher or (usual if ranks > 1 else None), ranks)
        if module:
            words += [module]
        else:
            words += ["megatron_kernels", command, *with_softmax(options)]
            words += [] if fused else ["--disable=kernels"]
            words += ["observed.py" if observed else script]
        words += [*MODEL.split(), f"--train-iters={steps}", *self.workspace.data_arguments]
        if "--position-embedding-type=rotary" not in arguments:
            words += ["--max-position-embeddings=64"]
        if deepspeed:
            words += ["--deepspeed", f"--deepspeed_config={folder}/config.json"]
            words += [f"--zero-stage={zero}"]
        words += [] if dtype == "fp32" else [f"--{dtype}"]
        words += [] if ON_GPU else ["--distributed-backend=gloo"]
        words += [*([] if fused else UNFUSED), *arguments.split()]
        done = self.start(
            words,
            status,
            OBSERVED_SCRIPT=script,
            OBSERVED_PRETEND="" if ON_GPU else pretend,
            OBSERVED_FOLDER=folder,
            NGPU_PER_HOST=ranks,  # or ezpz divides by the number of GPUs
            MEGATRON_KERNELS_BACKEND=backend if fused else "torch",
            **environment,
        )
        records = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        missed = [label for record in records for label in record["missed by build"]]
        assert not missed, f"`build --run` would not have built {missed}"
        return Result(done.stdout, done.stderr, records)

    def tool(self, path, *arguments):
        return self.start([sys.executable, "-m", "megatron_kernels", "run", path, *arguments])

    def start(self, words, status=0, **environment):
        """Runs a command in the fork's folder."""
        process = launching.start(words, self._environment(**environment), self.workspace.folder)
        done = launching.finish(process, timeout=1200)
        assert done.returncode == status, f"{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
        return done


def assert_follows(ours, theirs, dtype="bf16"):
    """Each step's loss: in 16 bits to bf16's spacing, in fp32 to what a few steps amplify."""
    assert len(ours.losses) == len(theirs.losses) > 0
    assert theirs.losses[-1] < theirs.losses[0]
    tolerance = 1e-4 if dtype == "fp32" else torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=tolerance, atol=0)
    # Adam hides a gradient's scale from the loss. The first norm is of the same weights in both,
    # and is logged to three decimals.
    first = ours.gradient_norms[:1], theirs.gradient_norms[:1]
    torch.testing.assert_close(*first, rtol=tolerance, atol=1e-3)
