"""Fused attention, the fused output layer and `build --run`, in the real forks."""

import pytest
import torch
from forks.test_argonne import AURORA
from forks.test_deepspeedai import CALM, DROPOUT, LLAMA, ROPE, TP2
from forks.training import COMPILED, assert_follows

pytestmark = pytest.mark.fork

DS, ANL, BS, TK = "deepspeedai", "argonne-lcf", "bigscience-workshop", "TurkuNLP"
ALIBI, ROTARY = "--position-embedding-type=alibi", "--position-embedding-type=rotary"
GLU = "--no-bias-gelu-fusion --glu-activation"
EVERYTHING = "--attention=sdpa --enable=linear-cross-entropy"
UNTIED = "--untie-embeddings-and-output-weights"


def assert_all_fused(result, *names):
    assert {"linear-cross-entropy", *names} <= set(result.summary("fused"))
    assert not [kernel for kernel in result.kernels if "softmax" in kernel]
    assert "megatron-kernels: sdpa" not in result.errors and "not applied" not in result.errors


@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [
        (DS, LLAMA, {"pretend": "cuda"}),
        (ANL, AURORA, {"pretend": "xpu", "zero": 1}),
        (BS, f"{ROTARY} {GLU}=geglu", {}),
        (TK, f"{ALIBI} --embed-layernorm", {}),
    ],
    ids=[DS, ANL, BS, TK],
)
def test_100_steps_follow_the_unfused_run(fork, owner, arguments, job):
    train, arguments = fork(owner).train, f"{arguments} {CALM}"
    ours = train(arguments, options=EVERYTHING, steps=100, **job)
    assert_follows(ours, train(arguments, steps=100, fused=False, **job))
    assert_all_fused(ours, "sdpa")


@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [
        pytest.param(TK, f"{ALIBI} {TP2} {GLU}=reglu", {"ranks": 2}, id="alibi-tp2"),
        pytest.param(
            TK, f"--reset-attention-mask {GLU}=liglu", {"deepspeed": False}, id="documents"
        ),
        pytest.param(
            DS,
            f"{TP2} --sequence-parallel {ROPE} --no-position-embedding",
            {"ranks": 2, "pretend": "cuda"},
            id="sequence-parallel",
        ),
        pytest.param(
            DS,
            f"--pipeline-model-parallel-size=2 --num-layers=4 {UNTIED} --num-key-value-heads=1",
            {"ranks": 2, "pretend": "cuda"},
            id="pp2-untied-one-group",
        ),
        pytest.param(DS, "--no-pipeline-parallel", {"zero": 3, "ranks": 2}, id="zero3"),
    ],
)
def test_variants_equal_the_unfused_run_in_fp32(fork, owner, arguments, job):
    train = fork(owner).train
    job = {**job, "dtype": "fp32", "steps": 4}
    ours = train(arguments, options=EVERYTHING, **job)
    assert_follows(ours, train(arguments, fused=False, **job), "fp32")
    assert_all_fused(ours, "sdpa")


def test_the_fused_output_layer_accumulates_bf16_gradients_over_stages(fork):
    train, job = fork(DS).train, {"ranks": 2, "steps": 3}
    arguments = f"--pipeline-model-parallel-size=2 {UNTIED}"
    ours, theirs = train(arguments, options=EVERYTHING, **job), train(arguments, fused=False, **job)
    assert_follows(ours, theirs)


@pytest.mark.parametrize(("owner", "arguments"), [(DS, ROPE), (ANL, ROPE)])
def test_ulysses_trains_what_one_rank_does(fork, owner, arguments):
    train, job = fork(owner).train, {"dtype": "fp32", "steps": 4, "zero": 1}
    arguments += " --no-pipeline-parallel"
    split = train(f"{arguments} --use-flash-attn-v2 --ds-sequence-parallel-size=2", ranks=2, **job)
    whole = train(arguments, fused=False, **job)
    torch.testing.assert_close(split.losses, whole.losses, rtol=1e-4, atol=0)
    assert {"flash-sdpa", "ulysses-loss"} <= set(split.summary("fused"))
    assert "cross_entropy_backward" in split.kernels


@pytest.mark.parametrize("flag", ["--use-flash-attn", "--use-flash-attn-builder"])
def test_a_flash_flag_needs_no_package(fork, flag):
    train, job = fork(DS).train, {"dtype": "fp32", "steps": 3}
    ours = train(f"{LLAMA} {flag}", options="--attention=sdpa", **job)
    assert_follows(ours, train(LLAMA, fused=False, **job), "fp32")
    assert "flash-sdpa" in ours.summary("fused")


def test_recomputation_under_tensor_parallelism_repeats_sdpas_dropout(fork):
    turku = fork(TK)
    # A CPU has no fused kernel with dropout, so there the plain formula plays that part.
    (turku.workspace.folder / "any_sdpa.py").write_text(
        "import contextlib, runpy\n"
        "from megatron_kernels.attention import choice, kernels\n"
        "kernels.sdpa_kernel = contextlib.nullcontext\n"
        "choice.torch_private._attention_choice = None\n"
        "runpy.run_path('pretrain_gpt.py', run_name='__main__')\n"
    )
    job = {"options": EVERYTHING, "ranks": 2, "script": "any_sdpa.py"}
    arguments = f"{ALIBI} {TP2} {DROPOUT}"
    plain = turku.train(arguments, steps=3, **job)
    recompute = "--checkpoint-activations --deepspeed-activation-checkpointing"
    again = turku.train(f"{arguments} {recompute}", steps=3, **job)
    assert torch.equal(again.losses, plain.losses)
    assert again.launches("activation_forward") > plain.launches("activation_forward")
    assert_all_fused(again, "sdpa")


@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [(DS, f"{DROPOUT} {ROPE} {TP2}", {"pretend": "cuda"}), (TK, f"{ALIBI} {DROPOUT} {TP2}", {})],
)
def test_a_job_needs_no_compiler_after_build(fork, owner, arguments, job, tmp_path):
    train, cache = fork(owner).train, {"MEGATRON_KERNELS_CACHE": tmp_path}
    options = f"--backend={COMPILED} --run {EVERYTHING}"
    (logs := tmp_path / "logs").mkdir()
    logged = f"{arguments} --log-path={logs}" if owner == TK else arguments
    built = train(logged, command="build", options=options, observed=False, **cache)
    assert not list(logs.iterdir())
    assert int(built.output.splitlines()[-1].split()[0]) < 150
    job = {**job, **cache, "ranks": 2, "steps": 1, "MEGATRON_KERNELS_NO_JIT": 1}
    assert "softmax_dropout_backward" in train(arguments, options=EVERYTHING, **job).kernels
