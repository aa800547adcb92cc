"""bigscience-workshop's fork and TurkuNLP's, unmodified, against their own unfused code."""

import pytest
import torch
from forks.training import GPT_KERNELS, assert_follows

pytestmark = pytest.mark.fork

BIGSCIENCE, TURKU = "bigscience-workshop", "TurkuNLP"
POSITIONS = "--position-embedding-type"


@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [
        pytest.param(BIGSCIENCE, "", {}, id="bigscience"),
        pytest.param(TURKU, "", {}, id="turku"),
        pytest.param(TURKU, "--tensor-model-parallel-size=2", {"ranks": 2}, id="turku-tp2"),
        pytest.param(BIGSCIENCE, f"{POSITIONS}=alibi", {"dtype": "fp32"}, id="alibi"),
        pytest.param(
            TURKU, "--glu-activation=swiglu --no-bias-gelu-fusion", {"dtype": "fp32"}, id="swiglu"
        ),
        pytest.param(
            BIGSCIENCE,
            "--reset-attention-mask --seq-length=47",
            {"dtype": "fp32", "script": "pretrain_prefix_lm.py"},
            id="prefix",
        ),
        pytest.param(
            TURKU,
            f"{POSITIONS}=rotary --reset-attention-mask --log-params-norm",
            {"deepspeed": False},
            id="rotary-without-deepspeed",
        ),
    ],
)
def test_loss_follows_the_unfused_run(fork, owner, arguments, job):
    ours = fork(owner).train(arguments, **job)
    assert_follows(ours, fork(owner).train(arguments, fused=False, **job), job.get("dtype", "bf16"))
    assert ours.kernels >= GPT_KERNELS | ({"rotary"} if "rotary" in arguments else set())
    assert ours.ranks[-1]["logits"] == ["torch.float32" if "dtype" in job else "torch.bfloat16"]


def test_an_odd_length_past_8192_reaches_the_kernels(fork):
    arguments = f"{POSITIONS}=rotary --seq-length=8193 --num-layers=1 --num-attention-heads=1"
    arguments += " --split=80,20,0 --abort-on-unmet-fused-kernel-constraints"
    result = fork(TURKU).train(arguments, steps=1)
    assert "softmax_backward" in result.kernels
    assert result.losses.isfinite().tolist() == [True]
    assert "unfused kernel invocations" not in result.output


def test_a_disabled_kernel_is_not_reached_through_the_forks_extensions_either(fork):
    ours = fork(TURKU).train(options="--disable softmax,norm")
    assert_follows(ours, fork(TURKU).train(fused=False))
    assert not [kernel for kernel in ours.kernels if "softmax" in kernel or "norm" in kernel]


def test_layer_norm_fusion_can_be_switched_off(fork):
    result = fork(TURKU).train("--no-layer-norm-fusion --attention-dropout=0.1", steps=2)
    assert not [kernel for kernel in result.kernels if "norm" in kernel]
    assert "softmax_dropout_backward" in result.kernels


def test_spawned_workers_load_the_same_data(fork):
    train = fork(BIGSCIENCE).train
    spawned = train("--num-workers=1", options="--workers spawn", steps=3)
    assert torch.equal(spawned.losses, train(steps=3).losses)
