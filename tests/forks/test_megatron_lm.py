"""`run` and `verify` in Megatron-LM: the newest package's training loop, and real checkouts."""

import functools
import json

import pytest
import torch
from forks.megatron_lm import FASTEST, LLAMA
from forks.training import assert_follows

pytestmark = pytest.mark.toolchain
CHECKOUTS = ("Megatron-LM-0.16", "Megatron-LM", "OpenEuroLLM")
SOURCES = ["package", *(pytest.param(name, marks=pytest.mark.fork) for name in CHECKOUTS)]
everywhere = pytest.mark.parametrize("source", SOURCES)
TENSOR = "--tensor-model-parallel-size=2"
PIPELINE = "--pipeline-model-parallel-size=2"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
LLAMA_KERNELS = {"norm_backward", "activation_backward", "dropout_add_forward", "rotary"}
QK_NORM_KERNELS = LLAMA_KERNELS - {"rotary"} | {"split_qkv_backward"}


@everywhere
def test_gpt_starts_with_its_default_flags_and_follows_the_run_without_us(lm, source):
    ours, theirs = lm(source).train("--bf16"), lm(source).train("--bf16", command=None)
    assert_follows(ours, theirs)
    names = ("softmax", "norm", "activation", "dropout_add", "cross_entropy")
    assert ours.kernels >= {f"{name}_backward" for name in names}
    assert ours.summary("fused") == [
        *(
            "accumulation",
            "bias-gelu",
            "cross-entropy",
            "dropout-add",
            "norm",
            "optimizer",
            "softmax",
        )
    ]
    assert "megatron-kernels: " not in ours.errors
    assert ours.ranks[0]["unchecked"] == []
    assert not any(rank["launches"] for rank in theirs.ranks)


@everywhere
@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (2, TENSOR), (2, PIPELINE), (2, SHARDED)], ids=str
)
def test_llama_in_fp32_follows_the_run_without_us(lm, source, ranks, layout):
    ours = lm(source).train(f"{LLAMA} {layout}", options=FASTEST, ranks=ranks)
    theirs = lm(source).train(f"{LLAMA} {layout}", command=None, ranks=ranks)
    assert_follows(ours, theirs, "fp32")
    assert ours.kernels >= LLAMA_KERNELS
    assert {"sdpa", "linear-cross-entropy"} <= {*ours.summary("fused")}
    assert not any(name.startswith("softmax") for name in ours.kernels)
    assert "runs without" not in ours.output
    assert not any(rank["logits"] or rank["unchecked"] for rank in ours.ranks)


@everywhere
def test_sequence_parallelism_trains_what_tensor_parallelism_does(lm, source):
    """Without apex, core has no norm for it, so there is no such run without us."""
    model = f"{LLAMA} --qk-layernorm {TENSOR}"
    ours = lm(source).train(f"{model} --sequence-parallel", options=FASTEST, ranks=2)
    assert_follows(ours, lm(source).train(model, command=None, ranks=2), "fp32")
    assert ours.kernels >= QK_NORM_KERNELS


@everywhere
@pytest.mark.parametrize(
    ("ranks", "options", "arguments"),
    [
        (1, FASTEST, LLAMA),
        (2, FASTEST, f"{LLAMA} {TENSOR}"),
        (2, "", f"{TENSOR} --attention-dropout=0.1 --hidden-dropout=0.2 --recompute-activations"),
    ],
    ids=["llama", "llama-tensor", "gpt-dropout"],
)
def test_verify_passes(lm, source, ranks, options, arguments):
    result = lm(source).train(
        f"--bf16 {arguments}", command="verify", options=f"--json {options}", ranks=ranks
    )
    report = json.loads(result.output)
    assert (report["passed"], report["reference"], report["notes"]) == (True, "fp32", [])
    assert report["fused"]["launches"] > 0 == report["unfused"]["launches"]


def test_verify_names_a_fusion_that_is_wrong(lm):
    result = lm("package").train(
        LLAMA,
        command="verify",
        options="--json --steps=1",
        status=1,
        OBSERVED_PLANT="rotary_embedding backward",
        MEGATRON_KERNELS_BACKEND="torch",
    )
    assert json.loads(result.output)["at_fault"] == ["rotary"]


@everywhere
@pytest.mark.parametrize(
    ("ranks", "optimizer"),
    [
        (1, ""),
        (2, "--use-distributed-optimizer"),
        (1, "--use-distributed-optimizer --ckpt-format=torch"),
    ],
)
def test_a_checkpoint_resumes_with_and_without_us(lm, source, ranks, optimizer, tmp_path):
    train = functools.partial(lm(source).train, options=FASTEST, ranks=ranks)
    model = f"{LLAMA} --bf16 {optimizer} --save-interval=1000"
    whole = train(model, steps=9)
    train(f"{model} --save={tmp_path}/ours", steps=3)
    model += " --override-opt_param-scheduler"
    again = train(f"{model} --load={tmp_path}/ours", steps=9)
    # Megatron-LM 0.16 logs the mean of its first two steps as the second one's loss.
    assert torch.equal(again.losses[[0, 2, 5]], whole.losses[[3, 5, 8]])
    theirs = train(f"{model} --load={tmp_path}/ours --save={tmp_path}/theirs", command=None)
    back = train(f"{model} --load={tmp_path}/theirs", steps=9)
    losses = torch.cat([theirs.losses[::2], back.losses[::2]])
    torch.testing.assert_close(losses, whole.losses[[3, 5, 6, 8]], rtol=2**-7, atol=0)
    assert back.kernels >= LLAMA_KERNELS


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        (
            "--attention=sdpa",
            "--softmax-type=off-by-one",
            "cannot be honoured: a layer's softmax has an offset",
        ),
        ("--enable=linear-cross-entropy", "--use-mup", "--use-mup needs the logits"),
        ("", "--transformer-impl=transformer_engine", "needs Transformer Engine"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(lm, options, arguments, message):
    result = lm("package").train(arguments, options=options, status=2)
    assert message in " ".join(result.errors.split())
    assert not len(result.losses)


@everywhere
def test_the_layer_spec_is_taken_by_name(lm, source):
    model = f"{LLAMA} --qk-layernorm"
    ours = lm(source).train(
        f"{model} --spec megatron_kernels.megatron.spec layer_spec", options="--attention=auto"
    )
    assert_follows(ours, lm(source).train(model, command=None), "fp32")
    assert "sdpa" in ours.summary("fused")
    assert ours.ranks[0]["unchecked"] == []
    assert ours.kernels >= QK_NORM_KERNELS


@pytest.mark.fork
def test_rocms_fork_of_an_older_core_gets_the_fusions_whose_code_is_known(lm):
    ours = lm("ROCm").train("--bf16 --no-persist-layer-norm")
    assert_follows(ours, lm("ROCm").train("--bf16", command=None))
    assert ours.summary("fused") == [
        "accumulation",
        "bias-gelu",
        "dropout-add",
        "optimizer",
        "softmax",
    ]
    assert "optimizer" not in ours.summary("fixes") and "optimizer: " in ours.summary("in part")[0]
    assert ours.kernels >= {"softmax_backward", "activation_backward", "dropout_add_backward"}
