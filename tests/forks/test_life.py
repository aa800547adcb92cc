"""A model's life in the real forks: it is saved, resumed, evaluated, converted and sampled from."""

import importlib.util
import re
import shutil
import subprocess

import pytest
import torch
from distributed import launching
from forks.test_argonne import AURORA
from forks.training import GPT_KERNELS, ON_GPU, SENTENCES, assert_follows

pytestmark = pytest.mark.fork

DEEPSPEEDAI, ARGONNE = "deepspeedai", "argonne-lcf"
BIGSCIENCE, TURKU = "bigscience-workshop", "TurkuNLP"
RELEASES = ("d488d80", "d53b723", "49f349c")
# What sets BLOOM's and LUMI's scripts apart. They train in bf16, as a pipeline, without ZeRO.
BLOOM = (
    "--position-embedding-type=alibi --embed-layernorm --weight-decay=0.1 "
    "--checkpoint-activations --deepspeed-activation-checkpointing"
) + " --sync-tp-duplicated-parameters" * ON_GPU  # gloo cannot average a parameter
FLAT = "--no-pipeline-parallel"
SLICED = {"zero_optimization": {"stage": 3, "sub_group_size": 20000}}
RECIPES = {
    "bloom-dp2": (TURKU, BLOOM, {"ranks": 2}),
    "prefix-zero1": (
        BIGSCIENCE,
        "--reset-attention-mask",
        {"zero": 1, "script": "pretrain_prefix_lm.py"},
    ),
    "bigscience-alone": (BIGSCIENCE, "", {"deepspeed": False}),
    "alone": (DEEPSPEEDAI, "", {"deepspeed": False, "pretend": "cuda"}),
    "zero0": (DEEPSPEEDAI, FLAT, {"pretend": "xpu"}),
    "rotary": (DEEPSPEEDAI, f"{FLAT} --use-rotary-position-embeddings", {"zero": 1}),
    "zero2": (DEEPSPEEDAI, FLAT, {"zero": 2, "pretend": "cuda"}),
    "zero3": (DEEPSPEEDAI, FLAT, {"zero": 3, "pretend": "cuda", "config": SLICED}),
    "aurora": (ARGONNE, AURORA, {"zero": 1, "pretend": "xpu"}),
}


def rewind(folder):
    """Leaves what a run would have, had it been stopped after step 4."""
    for name, text in (("latest", "global_step4"), ("latest_checkpointed_iteration.txt", "4")):
        if (folder / name).is_file():
            (folder / name).write_text(text)
    for later in ("global_step8", "iter_0000008"):
        shutil.rmtree(folder / later, ignore_errors=True)


@pytest.fixture(scope="session", params=RELEASES)
def released(tmp_path_factory, request):
    folder, commit = tmp_path_factory.mktemp(request.param, numbered=False), request.param
    archive = subprocess.run(["git", "archive", commit], cwd=launching.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit} in this clone")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resumed_run_has_the_losses_of_the_whole_one(fork, recipe, tmp_path):
    owner, arguments, job = RECIPES[recipe]
    whole = fork(owner).train(f"{arguments} --save={tmp_path} --save-interval=4", **job)
    rewind(tmp_path)
    resumed = fork(owner).train(f"{arguments} --load={tmp_path}", **job)
    assert len(whole.losses) == 8
    assert torch.equal(resumed.losses, whole.losses[4:])
    assert resumed.validation_loss == whole.validation_loss
    assert "softmax_backward" in resumed.kernels


@pytest.mark.parametrize("recipe", ["bloom-dp2", "alone", "zero0", "zero2", "zero3"])
def test_it_resumes_from_the_released_version(fork, recipe, released, tmp_path):
    owner, arguments, job = RECIPES[recipe]
    # The first release counted a step for each of ZeRO-3's slices, so here there is one.
    job = {**job, "config": None, "backend": "torch"}
    saving = f"{arguments} --save={tmp_path} --save-interval=4"
    whole = fork(owner).train(saving, released=released, **job)
    rewind(tmp_path)
    resumed = fork(owner).train(f"{arguments} --load={tmp_path}", **job)
    torch.testing.assert_close(resumed.losses, whole.losses[4:], rtol=1e-3, atol=0)
    had_l2_decay = (recipe, released.name) == ("zero0", RELEASES[0])
    assert ("trained with Adam and L2 decay" in resumed.output) == had_l2_decay


@pytest.mark.parametrize(
    ("owner", "arguments", "patch"),
    [
        (DEEPSPEEDAI, f"{FLAT} --use-rotary-position-embeddings", "rope-angles"),
        (TURKU, "--position-embedding-type=alibi --seq-length=600", "fp32-positions"),
    ],
    ids=["rotary", "alibi"],
)
@pytest.mark.parametrize("is_enabled", [False, True])
def test_a_released_checkpoint_keeps_its_function(
    fork, released, owner, arguments, patch, is_enabled, tmp_path
):
    if is_enabled and (patch, released.name) == ("fp32-positions", RELEASES[0]):
        pytest.skip("that release has no such option")
    arguments += f" --max-position-embeddings=600 --save={tmp_path} --save-interval=2"
    job = {"zero": 1, "backend": "torch", "pretend": "cuda" * (owner == DEEPSPEEDAI)}
    options = f"--enable={patch}" * is_enabled
    whole = fork(owner).train(arguments, options=options, released=released, **job)
    rewind(tmp_path)
    arguments += f" --load={tmp_path}"
    resumed = fork(owner).train(f"{arguments} --exit-interval=6", options=options, **job)
    again = fork(owner).train(arguments, **job)  # which needs the option no longer
    losses = torch.cat([resumed.losses, again.losses])
    torch.testing.assert_close(losses, whole.losses[4:], rtol=3e-4, atol=0)
    is_right = bool({"RoPE", "positions in fp32" * (owner == TURKU)} & set(again.summary("model")))
    assert is_right == is_enabled


def test_off_cuda_the_optimizer_is_the_one_that_cuda_has(fork, tmp_path):
    def train(arguments, **job):
        return fork(DEEPSPEEDAI).train(
            f"{FLAT} --weight-decay=0.1 {arguments}", dtype="fp32", **job
        )

    # The CUDA branch warms up on random numbers, so one seed would give the two other weights.
    train(f"--save={tmp_path} --save-interval=1", steps=1)
    start = f"--load={tmp_path} --finetune"
    on_cuda = train(start, pretend="cuda")
    assert_follows(train(start, pretend="xpu"), on_cuda, "fp32")
    unmended = train(start, pretend="xpu", options="--disable=adamw")
    assert unmended.losses[0] == on_cuda.losses[0]
    assert unmended.losses[-1] > on_cuda.losses[-1] + 0.01


def test_deepspeedais_checkpoint_is_converted_evaluated_and_decoded_from(fork, tmp_path):
    deepspeedai, model = fork(DEEPSPEEDAI), "--use-rotary-position-embeddings"
    job = {"dtype": "fp32", "pretend": "cuda"}
    trained = deepspeedai.train(f"{model} --save={tmp_path} --save-interval=8", **job)
    folders = f"--input_folder={tmp_path}/global_step8", f"--output_folder={tmp_path}/one"
    deepspeedai.tool("tools/convert_checkpoint/deepspeed_to_megatron.py", *folders)
    job["deepspeed"] = False
    loading = f"{model} --load={tmp_path}/one --no-load-optim --no-load-rng"
    evaluated = deepspeedai.train(f"{loading} --skip-train", **job)
    assert evaluated.validation_loss == pytest.approx(trained.validation_loss, rel=1e-4)

    decoded = deepspeedai.train(loading, script="generate_with_cache.py", **job)
    assert float(re.findall(r"largest difference: (\S+)", decoded.output)[0]) < 1e-4
    assert decoded.kernels >= {"softmax_forward", "rotary"}

    (tmp_path / "one/iter_0000008/mp_rank_00/model_optim_rng.pt").write_bytes(b"cut short")
    failed = deepspeedai.train(loading, status=1, **job)
    assert "no checkpoint was loaded" in failed.errors


def test_turkus_converter_keeps_the_model_or_refuses(fork, tmp_path):
    turku, script = fork(TURKU), "tools/convert_checkpoint/deepspeed_to_megatron.py"
    model = "--position-embedding-type=alibi --embed-layernorm --tensor-model-parallel-size=2"
    model += " --glu-activation=swiglu --no-bias-gelu-fusion"
    job = {"ranks": 2, "backend": "torch", "steps": 2, "dtype": "fp32"}
    trained = turku.train(f"{model} --save={tmp_path} --save-interval=2", zero=1, **job)
    folders = f"--input_folder={tmp_path}/global_step2", f"--output_folder={tmp_path}/plain"
    with pytest.raises(AssertionError, match=r"would scramble the gated MLP's .* --target_tp 2"):
        turku.tool(script, *folders)
    assert not (tmp_path / "plain").exists()
    turku.tool(script, *folders, "--target_tp=2", "--for_release")  # which rewinds the data
    loading = f"{model} --load={tmp_path}/plain --no-load-optim --no-load-rng --eval-only=1"
    evaluated = turku.train(loading, deepspeed=False, **job)
    assert evaluated.validation_loss == pytest.approx(trained.validation_loss, rel=1e-5)


def test_a_bf16_pipeline_resumes_from_a_universal_checkpoint(fork, tmp_path):
    deepspeedai = fork(DEEPSPEEDAI)
    whole = deepspeedai.train(f"--save={tmp_path} --save-interval=4", pretend="cuda")
    converter = importlib.util.find_spec("deepspeed").origin.replace(
        "__init__", "checkpoint/ds_to_universal"
    )
    folders = f"--input_folder={tmp_path}/global_step4", f"--output_folder={tmp_path}/universal"
    deepspeedai.tool(converter, *folders)
    resumed = deepspeedai.train(f"--load={tmp_path} --universal-checkpoint", pretend="cuda")
    torch.testing.assert_close(resumed.losses, whole.losses[4:], rtol=1e-3, atol=0)


def test_turkus_checkpoint_is_converted_and_sampled_from(fork, tmp_path):
    turku, converters = fork(TURKU), "tools/convert_checkpoint"
    turku.train(f"--save={tmp_path} --save-interval=4")
    saved = f"--input_folder={tmp_path}/global_step4"

    turku.tool(f"{converters}/ds_to_universal.py", saved, f"--output_folder={tmp_path}/universal")
    assert list((tmp_path / "universal/zero").glob("*query_key_value.weight/fp32.pt"))

    turku.tool(f"{converters}/deepspeed_to_megatron.py", saved, f"--output_folder={tmp_path}/plain")
    (tmp_path / "prompt").write_text("The statement\nstop\n")

    def sample(name, arguments):
        arguments += f" --load={tmp_path}/plain --no-load-optim --no-load-rng --greedy"
        arguments += f" --sample-input-file={tmp_path}/prompt --out-seq-length=8"
        arguments += f" --sample-output-file={tmp_path}/{name}"
        script = "tools/generate_samples_gpt.py"
        result = turku.train(arguments, script=script, deepspeed=False, dtype="fp32")
        assert "softmax_forward" in result.kernels
        return (tmp_path / name).read_text()

    assert sample("cached", "") == sample("recomputed", "--recompute") != ""


@pytest.mark.parametrize(
    ("owner", "arguments", "job"),
    [
        pytest.param(DEEPSPEEDAI, FLAT, {"script": "pretrain_bert.py", "zero": 1}, id="bert"),
        pytest.param(
            TURKU, "", {"script": "pretrain_bert.py", "deepspeed": False}, id="turku-bert"
        ),
        pytest.param(
            DEEPSPEEDAI,
            "--decoder-seq-length=48 --vocab-extra-ids=100",
            {"script": "pretrain_t5.py", "deepspeed": False, "pretend": "cuda"},
            id="t5",
        ),
    ],
)
def test_encoders_follow_the_unfused_run(fork, owner, arguments, job):
    arguments, job = f"{SENTENCES} {arguments}", {**job, "dtype": "fp32"}
    ours = fork(owner).train(arguments, **job)
    assert_follows(ours, fork(owner).train(arguments, fused=False, **job), "fp32")
    assert ours.kernels >= GPT_KERNELS
