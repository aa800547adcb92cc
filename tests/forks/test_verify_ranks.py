"""`verify` on what ranks hold in common, and on experts."""

import json

import pytest
import toolchains
from forks.megatron_lm import LLAMA, run_script
from forks.miniature import Miniature
from forks.test_megatron_lm import PIPELINE, SHARDED, TENSOR
from forks.test_verify import verify

EXPERTS = (
    f"{LLAMA} --bf16 --qk-layernorm --num-experts=4 --moe-router-topk=2 --seq-length=64 "
    "--moe-aux-loss-coeff=0.01 --moe-token-dispatcher-type=alltoall"
)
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
def test_experts_raise_no_false_alarm_in_twenty_seeds():
    run_script("with_core_experts.py", toolchains.require("core"), backend="torch")


@pytest.mark.toolchain
def test_experts_pass_on_two_expert_parallel_ranks(lm):
    layout = f"--expert-model-parallel-size=2 {SHARDED} --seed=3"
    report = verify_in_lm(lm("package"), f"{EXPERTS} {layout}", ranks=2)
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
