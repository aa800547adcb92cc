"""The miniature Megatron trains through the patches, and gets the gradients that it has without."""

import json
import sys

import pytest
import torch
from distributed import launching
from forks.miniature import BACKEND, Miniature, largest_error
from op_checks import swept

DS, BS = "deepspeedai", "bigscience"
ROPE, POSITIONS = "--use-rotary-position-embeddings", "--position-embedding-type"
LLAMA = f"{ROPE} --swiglu --normalization=rmsnorm --num-key-value-heads=2 --no-add-bias-linear"
SDPA, LINEAR = "--attention=sdpa", "--enable=linear-cross-entropy"
AUTO = "--attention=auto"  # plain `run`
GPT = "softmax norm bias-gelu dropout-add dropout-add-norm cross-entropy"
# What a fusion in the summary stands for, in training. The others launch no kernel of their own.
KERNELS = {
    "softmax": "softmax",
    "norm": "norm",
    "bias-gelu": "activation",
    "swiglu": "activation",
    "glu": "activation",
    "dropout-add": "dropout_add",
    "dropout-add-norm": "dropout_add_norm",
    "cross-entropy": "cross_entropy",
    "ulysses-loss": "cross_entropy",
    "linear-cross-entropy": "cross_entropy",
    "rotary": "rotary",
}


@pytest.fixture
def checkout(tmp_path):
    return lambda dialect: Miniature(dialect, tmp_path / dialect)


def families(trained):
    suffixes = ("_forward", "_dropout_backward", "_backward", "_qk")
    found = set()
    for kernel in trained.kernels:
        found.add(next((kernel.removesuffix(s) for s in suffixes if kernel.endswith(s)), kernel))
    return found


def assert_says_what_ran(trained, expected):
    fused = trained.summary("fused")
    assert sorted(fused) == sorted(expected.split())
    assert families(trained) == {KERNELS[name] for name in fused if name in KERNELS}
    assert trained.ranks[0]["built"] == trained.ranks[0]["loaded"]
    assert bool(trained.ranks[0]["sdpa"]) == any("sdpa" in name for name in fused)
    assert "is not applied" not in trained.errors


@pytest.mark.parametrize(
    ("dialect", "arguments", "options", "expected"),
    [
        pytest.param(
            DS,
            "--deepspeed --curriculum-seqlen=16",
            "",
            f"{GPT} linear-bias qkv",
            id="gpt-with-a-cropped-mask",
        ),
        pytest.param(
            DS,
            f"{ROPE} --rotary-percent=0.5 --reset-attention-mask --no-mem-efficient-ln",
            "",
            f"{GPT} linear-bias qkv rotary",
            id="documents-and-torchs-norm",
        ),
        pytest.param(
            DS,
            f"{LLAMA} --deepspeed --untie-embeddings-and-output-weights",
            f"{SDPA} {LINEAR}",
            "norm swiglu dropout-add dropout-add-norm linear-cross-entropy rotary qkv sdpa",
            id="llama-sdpa",
        ),
        pytest.param(
            DS,
            f"{LLAMA} --use-flash-attn-v2",
            SDPA,
            "norm swiglu dropout-add dropout-add-norm cross-entropy rotary qkv flash-sdpa",
            id="llama-flash",
        ),
        pytest.param(
            DS,
            f"{ROPE} --deepspeed --use-flash-attn-triton",
            "--disable=qkv",
            "norm bias-gelu dropout-add dropout-add-norm cross-entropy linear-bias "
            "rotary flash-sdpa",
            id="the-forks-own-split",
        ),
        pytest.param(
            BS,
            f"--deepspeed {POSITIONS}=rotary --glu-activation=geglu",
            "",
            f"{GPT.replace('bias-gelu', 'glu')} rotary",
            id="geglu",
        ),
        pytest.param(
            BS,
            f"{POSITIONS}=alibi --glu-activation=swiglu",
            f"{SDPA} {LINEAR}",
            "norm swiglu dropout-add dropout-add-norm linear-cross-entropy sdpa",
            id="alibi-sdpa",
        ),
        pytest.param(
            BS,
            f"--deepspeed {POSITIONS}=rotary --glu-activation=reglu --checkpoint-activations",
            SDPA,
            "norm glu dropout-add dropout-add-norm cross-entropy rotary sdpa",
            id="rotary-sdpa-recomputed",
        ),
        pytest.param(
            BS,
            "--prefix-lm --glu-activation=liglu",
            AUTO,
            "norm glu dropout-add dropout-add-norm cross-entropy sdpa",
            id="prefix",
        ),
        pytest.param(
            DS,
            f"{LLAMA} --reset-attention-mask --recompute-granularity=selective",
            AUTO,
            "norm swiglu dropout-add dropout-add-norm cross-entropy rotary qkv sdpa",
            id="plain-run-on-documents",
        ),
    ],
)
def test_fp32_gradients_equal_the_unpatched_models(checkout, dialect, arguments, options, expected):
    mini = checkout(dialect)
    ours = mini.train(arguments, options)
    # With fp32-positions, the reference would add ALiBi in our code too.
    off = "--disable=kernels,sdpa,fp32-positions"
    theirs = mini.train(arguments, f"{options.replace(SDPA, '')} {off}")
    assert theirs.summary("fused") == ["nothing"]
    assert not theirs.kernels and not theirs.ranks[0]["sdpa"]
    assert largest_error(ours, theirs) < 2e-5
    assert_says_what_ran(ours, expected)
    if "--num-key-value-heads" in arguments:
        # K and V are repeated only for a torch that has no enable_gqa.
        assert set(ours.ranks[0]["sdpa"]) == {(4, 2 if torch.__version__ >= "2.5" else 4)}
        assert ours.launches("rotary_qk") == 2 * 3  # layers, times forward, backward and evaluation


@pytest.mark.parametrize(
    ("dialect", "arguments", "more"),
    [
        (DS, "--deepspeed --recompute-granularity=selective", "linear-bias qkv"),
        (BS, "--fp32-residual-connection", ""),
    ],
)
def test_dropout_and_16_bit_logits(checkout, dialect, arguments, more):
    mini = checkout(dialect)
    arguments += " --bf16 --attention-dropout=0.0001 --hidden-dropout=0.0001"
    ours = mini.train(arguments)
    assert_says_what_ran(ours, f"{GPT} attention-dropout half-logits {more}")
    assert "softmax_dropout_backward" in ours.kernels
    assert any("cross_entropy_backward-bf16" in label for label in ours.ranks[0]["loaded"])
    assert largest_error(ours, mini.train(arguments, "--disable=kernels")) < 0.06
    assert "constraints for invoking" not in ours.output


@pytest.mark.parametrize(
    ("dialect", "arguments", "options"),
    [
        (DS, "--deepspeed", ""),
        (DS, f"{LLAMA} --recompute-granularity=selective", f"{SDPA} {LINEAR}"),
        (DS, "--use-flash-attn-v2 --apply-residual-connection-post-layernorm", ""),
        (BS, "", "--disable=dropout-add-norm,half-logits"),
        (BS, f"--deepspeed {POSITIONS}=alibi", f"{SDPA} {LINEAR}"),
    ],
)
def test_two_tensor_parallel_ranks_drop_what_the_fork_would(checkout, dialect, arguments, options):
    """The unfused run draws its masks as our kernels do, so the gradients must be equal."""
    mini, job = checkout(dialect), {"ranks": 2, "MINI_SAME_MASKS": 1}
    arguments += " --tensor-model-parallel-size=2 --attention-dropout=0.2 --hidden-dropout=0.3"
    ours = mini.train(arguments, options, **job)
    theirs = mini.train(arguments, "--disable=kernels,sdpa", **job)
    assert largest_error(ours, theirs) < 2e-5
    assert not theirs.kernels and not theirs.ranks[0]["sdpa"]
    assert {"dropout_add_backward", "cross_entropy_backward"} <= ours.kernels
    fuses_attention = "sdpa" in options or "flash" in arguments
    assert ("softmax_dropout_backward" not in ours.kernels) == fuses_attention
    assert bool(ours.ranks[0]["sdpa"]) == fuses_attention


@pytest.mark.parametrize(
    "weights",
    ["", "--loss-on-targets-only", "--reweight-loss-based-on-position-frequency"],
)
def test_a_prefix_models_loss_has_the_forks_divisor(checkout, weights):
    mini, arguments = checkout(BS), f"--deepspeed --prefix-lm {weights}"
    arguments += " --loss-on-targets-only" * ("reweight" in weights)
    ours = mini.train(arguments, LINEAR)
    assert largest_error(ours, mini.train(arguments, "--disable=kernels")) < 2e-5
    assert "linear-cross-entropy" in ours.summary("fused") and ours.summary("left") == [""]


@pytest.mark.parametrize(("memory", "loss"), [(0, "cross-entropy"), (-1, "linear-cross-entropy")])
def test_all_ranks_take_the_linear_loss_if_the_logits_crowd_one_device(checkout, memory, loss):
    mini, logits = checkout(BS), 2 * 24 * 64 * 4  # a rank's bytes
    script = mini.folder / "pretrain_gpt.py"
    size = f"{16 * logits} + {memory} * int(os.environ['RANK'])"
    small = (
        f"import os, megatron_kernels.distributed.devices as d\nd.memory_bytes = lambda _: {size}"
    )
    script.write_text(f"{small}\n{script.read_text()}")
    trained = mini.train("--deepspeed --tensor-model-parallel-size=2", AUTO, ranks=2)
    assert [name for name in trained.summary("fused") if "entropy" in name] == [loss]
    assert ("the logits fit" in " ".join(trained.summary("not used"))) == (not memory)


def test_ranks_whose_trials_disagree_all_take_the_softmax(checkout):
    mini = checkout(DS)
    script = mini.folder / "pretrain_gpt.py"
    faulty = "import os\nos.environ['MINI_SDPA_FACTOR'] = '1.' + os.environ['RANK']"
    script.write_text(f"{faulty}\n{script.read_text()}")
    trained = mini.train("--train-iters=3", AUTO, ranks=2)
    assert "on rank 1 the kernel flash_attention differs" in " ".join(trained.summary("in part"))
    assert trained.launches("softmax_backward") == 2 * 2  # layers, in the steps after the first
    with pytest.raises(AssertionError, match="`--attention sdpa` cannot be honoured"):
        mini.train("", SDPA, ranks=2)


def test_the_loss_under_ulysses(checkout):
    mini, arguments = checkout(DS), "--ds-sequence-parallel-size=2 --use-flash-attn-builder --bf16"
    ours = mini.train(arguments, ranks=2)
    assert largest_error(ours, mini.train(arguments, "--disable=kernels,sdpa", ranks=2)) < 0.06
    expected = "norm bias-gelu dropout-add dropout-add-norm ulysses-loss half-logits linear-bias"
    assert_says_what_ran(ours, f"{expected} flash-sdpa")
    assert not any("cross_entropy" in x and "fp32" in x for x in ours.ranks[0]["loaded"])


def test_a_new_model_gets_the_pipeline_models_rotary_embedding(checkout):
    mini = checkout(DS)
    pipeline = mini.train(f"{ROPE} --deepspeed", "--disable=kernels")
    mended, left = mini.train(ROPE), mini.train(ROPE, "--disable=rope-angles")
    losses = [run.tensors["loss"] for run in (pipeline, mended, left)]
    assert abs(losses[1] - losses[0]) < 1e-5 < 1e-4 < abs(losses[2] - losses[0])
    assert ["RoPE" in run.summary("model") for run in (pipeline, mended, left)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (f"{POSITIONS}=alibi", SDPA),
        swept(f"{POSITIONS}=alibi --prefix-lm", ""),
        (f"{POSITIONS}=rotary", ""),
    ],
)
def test_fp32_positions_brings_16_bits_close_to_fp32(checkout, arguments, options):
    mini = checkout(BS)
    arguments += " --seq-length=600 --num-layers=1"
    plain = {"MEGATRON_KERNELS_BACKEND": "torch"}
    exact = mini.train(arguments, **plain)
    rounded = mini.train(f"{arguments} --bf16", f"{options} --disable=fp32-positions", **plain)
    mended = mini.train(f"{arguments} --bf16", options, **plain)
    name = "encoder.layers.0.self_attention.query_key_value.weight"
    queries = [
        run.tensors[name].view(4, 3, 8, -1)[0, 0].float() for run in (exact, rounded, mended)
    ]
    errors = [torch.dist(each, queries[0]) / queries[0].norm() for each in queries[1:]]
    assert errors[1] < 0.03 and errors[1] < errors[0] / 2
    assert ["positions in fp32" in r.summary("model") for r in (rounded, mended)] == [0, 1]
    if options:
        assert "ALiBi in 16 bits" in ", ".join(rounded.summary("not used"))
        assert not rounded.ranks[0]["sdpa"] and mended.ranks[0]["sdpa"]


def test_rotary_embedding_works_with_cached_keys(checkout):
    results = checkout(BS).train(f"{POSITIONS}=rotary --generate=3").tensors
    torch.testing.assert_close(results["cached"], results["whole"])


@pytest.mark.parametrize(
    ("arguments", "environment", "reason"),
    [
        ("--attention-dropout=0.1", {}, "no fused attention for cpu and float32"),
        ("--use-flash-attn-triton", {"MINI_SDPA_FACTOR": 1.05}, "differs from our softmax by 5%"),
    ],
)
def test_without_a_sound_fused_kernel_our_softmax_runs(checkout, arguments, environment, reason):
    trained = checkout(DS).train(arguments, SDPA, **environment)
    assert reason in ", ".join(trained.summary("not used") + trained.summary("in part"))
    assert "softmax" in trained.summary("fused")
    # Two layers. Evaluation drops nothing, and for that a CPU has a kernel.
    assert trained.launches("softmax_forward") == (2 if "dropout" in arguments else 4)
    assert trained.ranks[0]["built"] == trained.ranks[0]["loaded"]


def test_the_forks_own_classes_reach_the_kernels_through_the_extensions(checkout):
    mini = checkout(BS)
    mini.edit("model/fused_layer_norm.py", "apply(x,", "apply(x * 1,")
    mini.edit("model/fused_softmax.py", "def forward(self, ", "def forward(self, /, ")
    trained = mini.train("--deepspeed")
    assert {"softmax_backward", "norm_backward"} <= trained.kernels
    assert trained.ranks[0]["built"] == trained.ranks[0]["loaded"]
    assert "the fork's own norm runs on our kernel" in trained.summary("note")
    unfused = mini.train("--deepspeed", "--disable=softmax,norm")
    assert not {"softmax_forward", "norm_forward"} & unfused.kernels
    assert largest_error(trained, unfused) < 2e-5


def test_a_script_with_a_loop_of_its_own_gets_the_summary_and_the_check(checkout):
    mini = checkout(DS)
    loop = """
    from megatron import initialize, training
    initialize.initialize_megatron()
    model = model_provider()
    torch.optim.SGD(model.parameters()).step()  # as DeepSpeed's fp16 optimizer does at its start
    forward_step(training.batches(), model).backward()
    torch.optim.SGD(model.parameters()).step()
    print("the second step")
    observer.finish({})
    """
    script = mini.folder / "pretrain_gpt.py"
    script.write_text(script.read_text().rpartition("    observer.finish")[0] + loop)
    trained = mini.train()
    assert_says_what_ran(trained, f"{GPT} linear-bias qkv")
    assert trained.output.count("megatron-kernels:") == 1
    assert trained.output.endswith("the second step\n")


NAME_THE_KERNELS = """
import sys
from megatron_kernels.backends import Backend
from megatron_kernels.cli.main import main
Backend.build = lambda self, specs, *_: [spec.label for spec in specs]
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("dialect", "arguments", "options", "config"),
    [
        (DS, f"{LLAMA} --bf16 --attention-dropout=0.1", f"{SDPA} {LINEAR}", "{}"),
        (
            BS,
            "--deepspeed --seq-length=136 --curriculum-seqlen=13",
            "",
            '{"curriculum_learning":{}}',
        ),
    ],
)
@pytest.mark.parametrize("compiles", [False, swept(True)])
def test_build_makes_all_that_a_job_loads(
    checkout, tmp_path, dialect, arguments, options, config, compiles
):
    mini = checkout(dialect)
    (tmp_path / "ds.json").write_text(config)
    arguments += f" --deepspeed-config={tmp_path}/ds.json"
    cache = {"MEGATRON_KERNELS_CACHE": tmp_path / "cache"} if compiles else {}
    program = ["-m", "megatron_kernels"] if compiles else ["-c", NAME_THE_KERNELS]
    words = ["build", "--json", f"--backend={BACKEND}", "--run", *mini.words(arguments, options)]
    (built,) = json.loads(launching.run([sys.executable, *program, *words], **cache).stdout)[
        "targets"
    ]
    assert len(built["libraries"]) < 150
    trained = mini.train(arguments, options, MEGATRON_KERNELS_NO_JIT=int(compiles), **cache)
    assert trained.kernels
    assert compiles or trained.ranks[0]["loaded"] <= set(built["libraries"])
