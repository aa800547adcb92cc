"""argonne-lcf/Megatron-DeepSpeed, unmodified, with the flags of its own ALCF/helpers.sh."""

import sys
from argparse import Namespace

import pytest
import torch
from distributed import launching
from forks.training import GPT_KERNELS, Fork, assert_follows

from megatron_kernels.megatron.patching import conventions

pytestmark = pytest.mark.fork

LLAMA = (
    "--swiglu --normalization=rmsnorm --disable-bias-linear --no-query-key-layer-scaling "
    "--use-rotary-position-embeddings --rotary-position-embeddings-theta=50000 "
    "--untie-embeddings-and-output-weights --num-key-value-heads=2 --ffn-hidden-size=176"
)
TRAINING = (
    "--optimizer=adamw --adam-beta2=0.95 --adam-eps=0.00001 --weight-decay=0.1 "
    "--accumulate-allreduce-grads-in-fp32 --no-gradient-accumulation-fusion "
    "--adjust-word-embedding-init --word-embedding-init-std=0.632455532 "
    "--use-checkpoint-opt_param-scheduler --timing-log-level=1 "
    "--data-file-list=corpora.txt --shuffle-sample-in-corpus --data-cache-path=index-cache"
)
NO_FUSION = "--no-bias-gelu-fusion --no-bias-dropout-fusion --no-masked-softmax-fusion"
AURORA = f"{LLAMA} {TRAINING} --no-pipeline-parallel"
WITHOUT_LAYERS = {
    **dict.fromkeys(("ffn_hidden_size", "max_position_embeddings", "padded_vocab_size"), 8),
    **dict.fromkeys(("swiglu", "fp16", "bf16"), False),
    **{"num_layers": 0, "kv_channels": 4, "rope_theta": 1e4, "layernorm_epsilon": 1e-5},
}


def test_it_starts_from_a_fresh_clone_with_its_own_flags(fork, tmp_path):
    fresh = Fork(fork("argonne-lcf").checkout, tmp_path / "clone", tmp_path)
    ours = fresh.train(f"{AURORA} {NO_FUSION}", zero=1, ranks=2, pretend="xpu")
    assert_follows(ours, fresh.train(AURORA, zero=1, ranks=2, pretend="xpu", fused=False))
    assert ours.kernels >= {"norm_backward", "activation_backward", "rotary"}
    assert "softmax_forward" not in ours.kernels
    assert "is not applied" not in ours.errors


@pytest.mark.parametrize(
    ("arguments", "job"),
    [
        pytest.param(AURORA, {"pretend": "cuda", "zero": 1}, id="llama-cuda"),
        pytest.param(f"{TRAINING} --no-pipeline-parallel", {"pretend": "xpu"}, id="gpt-xpu"),
        pytest.param(
            f"{LLAMA} {TRAINING} --pipeline-model-parallel-size=2",
            {"pretend": "xpu", "zero": 1, "ranks": 2},
            id="llama-pp2",
        ),
    ],
)
def test_loss_follows_the_unfused_run(fork, arguments, job):
    train = fork("argonne-lcf").train
    ours = train(arguments, dtype="fp32", **job)
    assert_follows(ours, train(arguments, dtype="fp32", fused=False, **job), "fp32")
    assert ours.kernels >= GPT_KERNELS - {
        "dropout_add_backward"
    }  # which has no work without a bias


@pytest.mark.parametrize("order", ["heads", "thirds"])
def test_its_converter_refuses_the_order_that_it_would_scramble(fork, order, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=8, **sizes)
    # The script asks for this model by name, and a folder of that name serves.
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "meta-llama/Llama-2-7b-hf")
    args = Namespace(**sizes, **WITHOUT_LAYERS)
    conventions.write(args, {"qkv": order})
    weight = torch.ones(8, 8)
    weights = {
        "embedding": {"word_embeddings": {"weight": weight}},
        "encoder": {"final_layernorm.weight": weight[0]},
        "output_layer": {"weight": weight},
    }
    torch.save({"args": args, "module": {"language_model": weights}}, tmp_path / "mp_rank_00.pt")
    script = fork("argonne-lcf").checkout / "mds_to_hf.py"
    words = [script, "--mds_checkpoint=mp_rank_00.pt", "--output_dir=out", "--cache_dir=cache"]
    command = [sys.executable, "-m", "megatron_kernels", "run", *words]
    environment = launching.environment(HF_HUB_OFFLINE=1)
    done = launching.finish(launching.start(command, environment, tmp_path))
    assert ("all of Q, then K, then V" in done.stderr) == (order == "thirds"), done.stderr
    assert (tmp_path / "out/pytorch_model.bin").exists() == (order == "heads"), done.stderr
