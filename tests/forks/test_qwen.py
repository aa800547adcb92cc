"""Tiny Qwen3 models, dense and with experts, in Megatron-LM's training loop."""

import functools
import json

import pytest
import torch
from forks.megatron_lm import FASTEST, LLAMA
from forks.test_megatron_lm import PIPELINE, SHARDED, TENSOR, everywhere
from forks.training import assert_follows

pytestmark = pytest.mark.toolchain
DENSE = f"{LLAMA} --qk-layernorm --kv-channels=32"  # with tied embeddings
EXPERTS = (
    f"{DENSE} --untie-embeddings-and-output-weights --num-experts=4 --moe-router-topk=2 "
    "--moe-ffn-hidden-size=40 --moe-aux-loss-coeff=0.01 --moe-token-dispatcher-type=alltoall "
    f"--expert-model-parallel-size=2 {SHARDED}"
)
OF_DENSE = {"split_qkv_forward", "split_qkv_backward", "redo_weight_gradient"}
OF_EXPERTS = {"list_places", "spread_tokens", "collect_tokens", "weighted_gate_backward"}
both_models = pytest.mark.parametrize(
    ("model", "ranks"), [(DENSE, 1), (EXPERTS, 2)], ids=["dense", "experts"]
)


@everywhere
@both_models
def test_it_follows_the_run_without_us_and_resumes(lm, source, model, ranks, tmp_path):
    train = functools.partial(lm(source).train, options=FASTEST, ranks=ranks)
    ours = train(f"{model} --save={tmp_path} --save-interval=3")
    assert_follows(ours, train(model, command=None), "fp32")
    expected = OF_DENSE | (OF_EXPERTS if model is EXPERTS else set())
    assert ours.kernels & (OF_DENSE | OF_EXPERTS | {"rotary"}) == expected
    assert "three-products" in ours.summary("fused") and "in part" not in ours.output
    assert not any(rank["unchecked"] or rank["missed by build"] for rank in ours.ranks)
    again = train(f"{model} --load={tmp_path} --ckpt-step=3")
    # Megatron-LM 0.16 logs the mean of its first two steps as the second one's loss.
    assert torch.equal(again.losses[::2], ours.losses[3::2])


@everywhere
@both_models
def test_it_passes_verify(lm, source, model, ranks):
    options = {"command": "verify", "options": f"--json --steps=2 {FASTEST}", "ranks": ranks}
    report = json.loads(lm(source).train(f"{model} --bf16", **options).output)
    assert (report["passed"], report["reference"]) == (True, "fp32")
    assert report["fused"]["launches"] > 0 == report["unfused"]["launches"]


@pytest.mark.fork
@pytest.mark.parametrize("layout", [TENSOR, PIPELINE])
def test_multi_token_prediction_takes_the_linear_loss(lm, layout):
    train = functools.partial(lm("Megatron-LM").train, f"{DENSE} --mtp-num-layers=1 {layout}")
    ours = train(options=FASTEST, ranks=2)
    assert_follows(ours, train(command=None, ranks=2), "fp32")
    assert ours.kernels >= OF_DENSE and not any(rank["logits"] for rank in ours.ranks)
    assert "in part" not in ours.output
