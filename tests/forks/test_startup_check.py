"""A wrong kernel stops `run` before its first step."""

from argparse import Namespace

import pytest
import torch
from distributed import launching
from forks.miniature import BACKEND, Miniature, largest_error

import megatron_kernels as mk
from megatron_kernels import ops
from megatron_kernels.megatron import choices, prebuild, startup_check
from megatron_kernels.megatron.job import Job
from megatron_kernels.ops.activation import ActivationBackward
from megatron_kernels.ops.norm import NormForward
from megatron_kernels.runtime import kernel

# The kernel is given a wrong epsilon, on the last rank only. The formula is not.
PLANTED = """
import os, runpy
from megatron_kernels.ops.norm import NormForward
launch = NormForward.launch
if os.environ["RANK"] == "1":
    NormForward.launch = lambda call, *rest: launch(call._replace(eps=1.0), *rest)
try:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "pretrain_gpt.py"), run_name="__main__")
except Exception as error:
    print(f"rank {os.environ['RANK']} stopped: {error}", flush=True)
"""


def test_a_kernel_that_is_wrong_on_one_of_two_ranks_stops_both(tmp_path):
    mini = Miniature("bigscience", tmp_path)
    mini.edit("training.py", "    optimizer.zero_grad()", "    print('a step')")
    (tmp_path / "planted.py").write_text(PLANTED)

    def run(options=""):
        words = mini.words("--bf16 --tensor-model-parallel-size=2", options, "planted.py")
        command = [*launching.launcher("torchrun", 2), "megatron_kernels", "run", *words]
        return launching.run(
            command, MEGATRON_KERNELS_BACKEND=BACKEND, CUDA_VISIBLE_DEVICES=""
        ).stdout

    stopped = run()
    assert "a step" not in stopped
    assert "rank 0 stopped: a kernel" in stopped and "rank 1 stopped: a kernel" in stopped
    named = "rank 1 on", f"backend {BACKEND}", "norm_forward", "megatron-kernels report"
    for words in (*named, "`--disable norm,extension-kernels`"):
        assert stopped.count(words) == 2
    assert run("--disable=norm,extension-kernels").count("a step") == 2


def test_it_changes_no_result(tmp_path):
    mini, arguments = (
        Miniature("deepspeedai", tmp_path),
        "--attention-dropout=0.2 --hidden-dropout=0.2",
    )
    checked, unchecked = (mini.train(arguments, o) for o in ("", "--disable=startup-check"))
    assert largest_error(checked, unchecked) == 0
    assert checked.ranks[0]["launches"] == unchecked.ranks[0]["launches"]
    assert ["startup-check" in run.summary("fixes") for run in (checked, unchecked)] == [1, 0]


@pytest.fixture
def faults(monkeypatch, fresh_instances):
    """Checks a job of real widths that uses every fusion."""
    monkeypatch.setattr(choices, "uses", lambda job, name: name != "glu")

    def find(dtype):
        sizes = {"hidden_size": 2048, "ffn_hidden_size": 5504, "kv_channels": 128}
        sizes |= {"seq_length": 4096, "padded_vocab_size": 50304, "tensor_model_parallel_size": 2}
        rates = {"attention_dropout": 0.1, "hidden_dropout": 0.1}
        options = {"swiglu": True, "mem_efficient_ln": True, "fp32_residual_connection": False}
        job = Job(
            Namespace(**sizes, **rates, **options, params_dtype=dtype), device=torch.device("cpu")
        )
        with mk.use_backend(BACKEND):
            prebuild.build(job)
            return dict(startup_check._faults(job))

    return find


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sound_kernels_pass(faults, dtype, monkeypatch):
    launches, run = [], kernel.Instance.run
    monkeypatch.setattr(kernel.Instance, "run", lambda *args: launches.append(run(*args)))
    counts = ops.launch_counts.copy()
    assert faults(dtype) == {}
    assert len(launches) > 30 and ops.launch_counts == counts


@pytest.mark.parametrize(
    ("op", "spoil", "fusions"),
    [
        (NormForward, lambda y, *_: y.mul_(1.02), {"norm"}),
        (NormForward, lambda y, *_: y[-1, -1, -1].fill_(torch.nan), {"norm"}),
        (ActivationBackward, lambda dx, _: dx[0, 0, :8].fill_(8), {"bias-gelu", "swiglu"}),
    ],
    ids=["2% too large", "one NaN", "one vector unwritten"],
)
def test_a_small_fault_is_found_in_bf16(faults, op, spoil, fusions, monkeypatch):
    launch = op.launch

    def wrong(call, launcher, *outputs):
        launch(call, launcher, *outputs)
        spoil(*outputs)

    monkeypatch.setattr(op, "launch", wrong)
    assert faults(torch.bfloat16).keys() == fusions
