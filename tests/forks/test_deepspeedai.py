"""deepspeedai/Megatron-DeepSpeed, unmodified, against its own unfused code."""

import json
import shutil
import sys

import pytest
import torch
from distributed import launching
from forks.training import COMPILED, GPT_KERNELS, assert_follows

pytestmark = pytest.mark.fork

DROPOUT = "--attention-dropout=0.1 --hidden-dropout=0.1"
# At the short runs' rate a long run spikes, and then even the fork's own two GELUs part ways.
CALM = "--lr=1e-3 --lr-warmup-iters=20"
TP2 = "--tensor-model-parallel-size=2"
ROPE = "--use-rotary-position-embeddings"
LLAMA = f"--normalization=rmsnorm --swiglu {ROPE} --num-key-value-heads=2 --disable-bias-linear"


@pytest.fixture
def train(fork):
    return fork("deepspeedai").train


@pytest.mark.parametrize(
    ("arguments", "job"),
    [
        pytest.param(CALM, {"steps": 100}, id="100-steps"),
        pytest.param("", {"pretend": "cuda", "launcher": "torchrun"}, id="gpu-classes"),
        pytest.param(TP2, {"ranks": 2, "launcher": "deepspeed"}, id="tp2-deepspeed"),
        pytest.param(
            "--pipeline-model-parallel-size=2", {"ranks": 2, "launcher": "mpich"}, id="pp2-mpich"
        ),
        pytest.param(
            "--no-pipeline-parallel", {"ranks": 2, "zero": 2, "pretend": "cuda"}, id="zero2"
        ),
        pytest.param("--apply-layernorm-1p", {"dtype": "fp16", "pretend": "cuda"}, id="fp16-1p"),
    ],
)
def test_loss_follows_the_unfused_run(train, arguments, job):
    ours, theirs = train(arguments, **job), train(arguments, fused=False, **job)
    assert_follows(ours, theirs)
    assert ours.kernels >= GPT_KERNELS
    assert "torch.float32" not in ours.ranks[-1]["logits"] != []
    assert ours.output.count("megatron-kernels:\n") == 1
    assert theirs.summary("fused") == ["nothing"]


@pytest.mark.parametrize(
    ("arguments", "job", "kernels"),
    [
        pytest.param(
            "--no-pipeline-parallel --reset-attention-mask --seq-length=47",
            {"pretend": "xpu"},
            GPT_KERNELS,
            id="documents-odd-length-xpu",
        ),
        pytest.param(LLAMA, {"pretend": "cuda"}, {"rotary", "activation_backward"}, id="llama"),
        pytest.param(
            f"--no-pipeline-parallel --swiglu {ROPE} --rotary-percent=0.5 --normalization=rmsnorm",
            {"zero": 3},
            {"rotary", "activation_backward", "norm_backward"},
            id="zero3-biased-swiglu",
        ),
        pytest.param(
            f"{TP2} --sequence-parallel {LLAMA} --no-position-embedding",
            {"ranks": 2, "pretend": "cuda"},
            {"rotary", "dropout_add_norm_backward"},
            id="sequence-parallel",
        ),
        pytest.param("", {"pretend": "cuda", "deepspeed": False}, GPT_KERNELS, id="no-deepspeed"),
        pytest.param(
            "--no-pipeline-parallel --num-experts=2",
            {},
            GPT_KERNELS,
            id="mixture-of-experts",
        ),
    ],
)
def test_variants_equal_the_unfused_run_in_fp32(train, arguments, job, kernels):
    ours = train(arguments, dtype="fp32", **job)
    assert_follows(ours, train(arguments, dtype="fp32", fused=False, **job), "fp32")
    assert ours.kernels >= kernels


@pytest.mark.parametrize(
    "recompute",
    [
        "--checkpoint-activations --deepspeed-activation-checkpointing",
        "--checkpoint-activations",
        "--recompute-granularity=selective",
    ],
)
def test_recomputation_under_tensor_parallelism_repeats_the_dropout(train, recompute):
    plain = train(f"{TP2} {DROPOUT}", ranks=2)
    again = train(f"{TP2} {DROPOUT} {recompute}", ranks=2)
    assert "softmax_dropout_backward" in plain.kernels
    assert again.summary("fused") == plain.summary("fused")
    assert again.launches("softmax_forward") > plain.launches("softmax_forward")
    assert torch.equal(again.losses, plain.losses)


def test_with_dropout_the_loss_stays_within_the_spread_between_seeds(train):
    def late_loss(seed, fused):
        return train(f"{CALM} {DROPOUT} --seed={seed}", steps=100, fused=fused).losses[-20:].mean()

    theirs = torch.stack([late_loss(seed, fused=False) for seed in (1, 2, 3)])
    assert abs(late_loss(1, fused=True) - theirs[0]) <= theirs.max() - theirs.min()


def _layout(value):
    if isinstance(value, dict):
        return {key: _layout(item) for key, item in value.items()}
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else type(value)


def test_checkpoints_resume_and_pass_both_ways(train, tmp_path):
    def run(arguments, **job):
        return train(arguments, pretend="cuda", zero=1, **job)

    # On a CPU the data loader draws from the generator of the hidden dropout, when it restarts.
    dropout, whole = "--attention-dropout=0.1", {}
    for fused in (True, False):
        folder = tmp_path / str(fused)
        whole[fused] = run(f"{dropout * fused} --save={folder} --save-interval=4", fused=fused)
        shutil.rmtree(folder / "global_step8")
        (folder / "latest").write_text("global_step4")
    assert torch.equal(run(f"{dropout} --load={tmp_path}/True").losses, whole[True].losses[4:])

    theirs_resumed = run(f"--load={tmp_path}/False")
    torch.testing.assert_close(theirs_resumed.losses, whole[False].losses[4:], rtol=2**-7, atol=0)
    assert_follows(run(f"--load={tmp_path}/True"), run(f"--load={tmp_path}/True", fused=False))

    files = sorted((tmp_path / "True/global_step4").glob("*.pt"))
    assert not any(b"megatron_kernels." in path.read_bytes() for path in files)
    layers = [path for path in files if path.name.startswith("layer_")]
    assert len(layers) == 4
    for path in layers:
        twin = tmp_path / "False/global_step4" / path.name
        assert _layout(torch.load(path)) == _layout(torch.load(twin))


def test_the_forks_switches_turn_fusion_off(train):
    switches = "--no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion"
    result = train(switches, steps=2)
    assert {name.partition("_")[0] for name in result.kernels} == {"norm", "cross"}
    assert "softmax: --no-masked-softmax-fusion" in result.summary("not used")


@pytest.mark.parametrize("arguments", ["", "--no-pipeline-parallel --reset-attention-mask"])
def test_sdpa_trains_the_same_model(train, arguments):
    ours = train(arguments, options="--attention sdpa", dtype="fp32")
    assert_follows(ours, train(arguments, fused=False, dtype="fp32"), "fp32")
    assert "softmax_forward" not in ours.kernels
    assert "sdpa" in ours.summary("fused")


def test_a_new_model_gets_the_pipeline_models_rotary_embedding(train):
    pipeline = train(ROPE, dtype="fp32")
    repaired = train(f"{ROPE} --no-pipeline-parallel", dtype="fp32")
    left = train(f"{ROPE} --no-pipeline-parallel", options="--disable rope-angles", dtype="fp32")
    # The flat model logs no gradient norm.
    torch.testing.assert_close(repaired.losses, pipeline.losses, rtol=1e-4, atol=0)
    assert not torch.allclose(left.losses, pipeline.losses, rtol=1e-4, atol=0)


def test_loader_workers_can_be_forked_or_spawned(train):
    forked, spawned = (
        train("--num-workers=1", options=f"--workers {method}", observed=False, steps=3)
        for method in ("fork", "spawn")
    )
    assert len(forked.losses) == 3
    assert torch.equal(forked.losses, spawned.losses)


def test_a_calls_kernels_are_compiled_together_and_checked(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_KERNELS_CACHE", str(tmp_path))
    result = train(f"{DROPOUT} {ROPE} --eval-iters=0", steps=2)
    builds = [line for line in result.errors.splitlines() if "megatron_kernels: compiling" in line]
    assert len(builds) > 4 and sum(" more for " not in line for line in builds) <= 1  # rotary's
    assert result.ranks[0]["unchecked"] == []


def test_install_on_the_first_line_works_under_mpich(fork):
    deepspeedai = fork("deepspeedai")
    folder = deepspeedai.workspace.folder
    first_line = "import megatron_kernels as mk; mk.install()\n"
    (folder / "installs.py").write_text(first_line + (folder / "observed.py").read_text())
    result = deepspeedai.train(module="installs", ranks=2, launcher="mpich", steps=2)
    assert len(result.ranks) == len(result.losses) == 2
    assert result.kernels >= GPT_KERNELS


def test_time_step_measures_both_runs(fork):
    command = [sys.executable, launching.ROOT / "tools/time_step.py", fork("deepspeedai").checkout]
    command += ["--layers=1", "--hidden=64", "--heads=4", "--sequence=48"]
    command += ["--vocabulary=128", "--json"]
    results = json.loads(launching.run(command, MEGATRON_KERNELS_BACKEND=COMPILED).stdout)
    assert results["unfused"]["our_launches"] == 0 < results["fused"]["our_launches"]
    assert {"matrix products", "softmax"} <= set(results["unfused"]["kinds"])
    assert {"matrix products", "fused attention"} <= set(results["fused"]["kinds"])
