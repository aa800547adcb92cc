"""Trains a tiny GPT in a real fork, through `megatron-kernels run`."""

import json
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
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
        return self._logged("grad norm")

    def _logged(self, name):
        pattern = rf"iteration +\d+/.*?\| {name}: (\S+)"
        return torch.tensor([float(x) for x in re.findall(pattern, self.output)]).double()

    def summary(self, label):
        """What the summary lists after a label."""
        block = self.output.partition("megatron-kernels:\n")[2].replace("\n" + " " * 12, " ")
        return ", ".join(re.findall(rf"^  {label} +(.*)", block, re.M)).split(", ")

    def launches(self, kernel):
        return sum(count for _, name, count in self.ranks[0]["launches"] if name == kernel)

    @property
    def kernels(self):
        """Launched on any rank, all of which must have used the compiled backend."""
        launches = [each for rank in self.ranks for each in rank["launches"]]
        assert all(rank["launches"] for rank in self.ranks)
        assert {backend for backend, _, _ in launches} == {COMPILED}
        return {kernel for _, kernel, _ in launches}


class Fork:
    def __init__(self, checkout, folder):
        self.checkout = checkout
        self.workspace = Workspace.create(checkout, folder)
        shutil.copy(Path(__file__).with_name("observed.py"), folder)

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
        backend=COMPILED,
        script="pretrain_gpt.py",
        observed=True,
        deepspeed=True,
        pretend="",
        module=None,  # started in place of `megatron_kernels run`
    ):
        if ON_GPU and ranks > torch.cuda.device_count():
            pytest.skip(f"needs {ranks} GPUs")
        folder = Path(tempfile.mkdtemp(dir=self.workspace.folder))
        config = {
            "train_batch_size": 4,
            "train_micro_batch_size_per_gpu": 2,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": zero},
            "bf16": {"enabled": dtype == "bf16"},
            "fp16": {"enabled": dtype == "fp16", "initial_scale_power": 8},
        }
        (folder / "config.json").write_text(json.dumps(config))
        command = launching.launcher(launcher or ("torchrun" if ranks > 1 else None), ranks)
        if module:
            command += [module]
        else:
            command += ["megatron_kernels", "run", *options.split()]
            command += [] if fused else ["--disable=kernels"]
            command += ["observed.py" if observed else script]
        command += [*MODEL.split(), f"--train-iters={steps}"]
        command += self.workspace.data_arguments
        if "--position-embedding-type=rotary" not in arguments:
            command += ["--max-position-embeddings=64"]
        if deepspeed:
            command += ["--deepspeed", f"--deepspeed_config={folder}/config.json"]
            command += [f"--zero-stage={zero}"]
        command += [] if dtype == "fp32" else [f"--{dtype}"]
        command += [] if ON_GPU else ["--distributed-backend=gloo"]
        command += [*([] if fused else UNFUSED), *arguments.split()]
        done = launching.run(
            command,
            cwd=self.workspace.folder,
            timeout=1200,
            OBSERVED_SCRIPT=script,
            OBSERVED_PRETEND="" if ON_GPU else pretend,
            OBSERVED_FOLDER=folder,
            CUDA_DEVICE_MAX_CONNECTIONS=1,
            MEGATRON_KERNELS_BACKEND=backend if fused else "torch",
        )
        records = [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]
        return Result(done.stdout, done.stderr, records)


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
