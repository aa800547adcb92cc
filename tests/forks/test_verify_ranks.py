"""`verify` on what ranks hold in common, and on experts."""

import json
import os

import pytest
from forks.megatron_lm import LLAMA
from forks.miniature import Miniature
from forks.test_megatron_lm import PIPELINE, SHARDED, TENSOR
from forks.test_verify import verify

EXPERTS = (
    f"{LLAMA} --bf16 --qk-layernorm --num-experts=4 --moe-router-topk=2 --seq-length=64 "
    "--moe-aux-loss-coeff=0.01 --moe-token-dispatcher-type=alltoall"
)
SEEDS = range(int(os.environ.get("VERIFY_SEEDS", 1)))
DRIFT = """if mpu.dist.get_rank():
        dict(model[0].named_parameters())[NAME].grad.add_(0.1)
    norm = optimizer.step()"""


@pytest.mark.parametrize("layout", ["--tensor-model-parallel-size=2", ""], ids=["tensor", "data"])
def test_a_drift_that_every_run_shares_fails_with_the_parameters_name(layout, tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    name = "encoder.layers.1.input_layernorm.bias"
    checkout.edit("training.py", "norm = optimizer.step()", DRIFT.replace("NAME", repr(name)))
    done = verify(checkout, layout, "--json --steps=1", ranks=2)
    report = json.loads(done.stdout)
    assert (done.returncode, report["at_fault"]) == (1, [])
    (failure,) = report["failures"]
    assert failure.endswith(f"have drifted apart: {name}")


def verify_in_lm(checkout, arguments, **job):
    options = {"command": "verify", "options": "--json --steps=2", **job}
    return json.loads(checkout.train(arguments, MEGATRON_KERNELS_BACKEND="torch", **options).output)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        *((1, f"--seed={seed + 1}") for seed in SEEDS),
        (2, f"--expert-model-parallel-size=2 {SHARDED}"),
    ],
)
def test_experts_raise_no_false_alarm(lm, ranks, arguments):
    report = verify_in_lm(lm("package"), f"{EXPERTS} {arguments}", ranks=ranks)
    assert (report["failures"], report["reference"]) == ([], "fp32")


@pytest.mark.toolchain
def test_a_fault_is_found_among_experts(lm):
    report = verify_in_lm(lm("package"), EXPERTS, status=1, OBSERVED_PLANT="rms_norm backward")
    assert report["at_fault"] == ["norm"]


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "layout", [PIPELINE, f"{TENSOR} --sequence-parallel --qk-layernorm --softmax-type=learnable"]
)
def test_sound_ranks_do_not_drift(lm, layout):
    assert verify_in_lm(lm("package"), layout, ranks=2)["failures"] == []


@pytest.mark.toolchain
def test_tied_embeddings_that_drift_are_named(lm):
    report = verify_in_lm(lm("package"), PIPELINE, ranks=2, status=1, TINY_UNTIES=1)
    assert report["failures"][0].endswith("embedding.word_embeddings.weight, output_layer.weight")
