"""`verify`, on the miniature Megatron."""

import json
import os
import re
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from distributed import launching
from forks.miniature import BACKEND, Miniature
from op_checks import swept

from megatron_kernels.cli.main import main
from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.verify import comparison, dropout, gradients
from megatron_kernels.megatron.verify.arguments import Sandbox
from megatron_kernels.megatron.verify.training import Training

ROPE = "--use-rotary-position-embeddings"
LLAMA = f"{ROPE} --deepspeed --swiglu --normalization=rmsnorm --no-add-bias-linear"
# For each op that a fusion calls: a dialect, its arguments, and the options of `run`.
USERS = {
    "scaled_masked_softmax": ("deepspeedai", "", ""),
    "layer_norm": ("deepspeedai", "", ""),
    "bias_gelu": ("deepspeedai", "", ""),
    # Otherwise it serves only the last layer, whose scale the final norm cancels.
    "bias_dropout_add": ("deepspeedai", "", "--disable=dropout-add-norm"),
    "bias_dropout_add_layer_norm": ("deepspeedai", "", ""),
    "vocab_parallel_cross_entropy": ("deepspeedai", "", ""),
    "linear_cross_entropy": ("deepspeedai", "", "--enable=linear-cross-entropy"),
    "rms_norm": ("deepspeedai", LLAMA, ""),
    "bias_dropout_add_rms_norm": ("deepspeedai", LLAMA, ""),
    "rotary_embedding": ("deepspeedai", LLAMA, "--disable=qkv"),
    "attend": ("deepspeedai", "", "--attention=sdpa"),
    "split": ("deepspeedai", "", ""),
    "linear": ("deepspeedai", "", ""),
    "rotary_embedding_qk": ("bigscience", "--position-embedding-type=rotary", ""),
    "gated_activation": ("deepspeedai", LLAMA, ""),
}
FUSIONS = {
    **dict.fromkeys(("layer_norm", "rms_norm"), "norm"),
    **{f"bias_dropout_add_{norm}_norm": "dropout-add-norm" for norm in ("layer", "rms")},
    **dict.fromkeys(("rotary_embedding", "rotary_embedding_qk"), "rotary"),
    "scaled_masked_softmax": "softmax",
    "bias_gelu": "bias-gelu",
    "bias_dropout_add": "dropout-add",
    "vocab_parallel_cross_entropy": "cross-entropy",
    "linear_cross_entropy": "linear-cross-entropy",
    "attend": "sdpa",
    "split": "qkv",
    "linear": "linear-bias",
    "gated_activation": "swiglu",
}


def verify(checkout, arguments="", options="", ranks=1, backend="torch", **environment):
    command = launching.launcher("forked" if ranks > 1 else None, ranks)
    command += ["megatron_kernels", "verify", *checkout.words(arguments, options)]
    settings = {"MEGATRON_KERNELS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", **environment}
    return launching.finish(launching.start(command, launching.environment(**settings)))


EVERY_FAULT = [(op, way) for op in USERS for way in ("forward", "backward")]
EVERY_FAULT.remove(("linear", "backward"))  # which stays the fork's own
SOME_FAULTS = [
    ("scaled_masked_softmax", "backward"),
    ("bias_dropout_add_rms_norm", "forward"),
    ("linear_cross_entropy", "backward"),
]


@pytest.mark.parametrize("faults", [SOME_FAULTS, swept(EVERY_FAULT)], ids=["some", "every"])
def test_it_finds_an_error_of_3_percent_in_an_op_through_the_noise_of_bf16(faults, tmp_path):
    checkouts = {name: Miniature(name, tmp_path / name) for name in ("deepspeedai", "bigscience")}
    planted = [(op, way, USERS[op]) for op, way in faults]
    sound = [(None, None, user) for user in dict.fromkeys(USERS[op] for op, _ in faults)]
    cases = [
        {"op": op, "direction": way, "words": checkouts[name].words(f"{arguments} --bf16", options)}
        for op, way, (name, arguments, options) in sound + planted
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))
    command = [sys.executable, Path(__file__).with_name("planting.py"), tmp_path / "cases.json"]
    done = launching.run(command, MEGATRON_KERNELS_BACKEND="torch", CUDA_VISIBLE_DEVICES="")
    misjudged = []
    for case, printed in zip(cases, done.stdout.split("\f")[:-1], strict=True):
        text, _, status = printed.rpartition("status ")
        assert text.strip(), done.stderr[-3000:]
        expected = ["gradients differ beyond their bounds"] if case["op"] else []
        report = json.loads(text)
        assert report["reference"] == "fp32"
        found = report["failures"][-1:], int(status), report["at_fault"]
        if found != (expected, len(expected), [FUSIONS[case["op"]]] if case["op"] else []):
            misjudged.append((case["op"], case["direction"], found, report["parameters"][0]))
    assert not misjudged, "\n".join(map(str, misjudged))


def test_it_passes_the_kernels_and_their_dropout_on_two_ranks(tmp_path):
    arguments = "--deepspeed --train-iters=9 --attention-dropout=0.1 --hidden-dropout=0.1"
    done = verify(Miniature("deepspeedai", tmp_path), arguments, "--json --steps=3", 2, BACKEND)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["passed"], report["ranks"], report["backend"]) == (True, 2, BACKEND)
    assert report["unfused"]["launches"] == 0 < report["fused"]["launches"]
    assert len(report["steps"]) == 3
    assert report["compared"] > 40 and report["notes"] == []


def test_a_wrong_kernel_is_named_with_a_command_that_trains_without_it(tmp_path):
    checkout = Miniature("bigscience", tmp_path)
    planted = "import megatron_kernels as mk\nnorm = mk.layer_norm\n"
    planted += "mk.layer_norm = lambda *args, **options: 1.1 * norm(*args, **options)\n"
    (tmp_path / "fault.py").write_text(planted)
    script = tmp_path / "pretrain_gpt.py"
    script.write_text(f"import fault\n{script.read_text()}")
    done = verify(checkout, "--bf16", "--enable=fp32-positions")
    assert done.returncode == 1 and "At fault: norm." in done.stdout
    options = "--attention=softmax --enable=fp32-positions --disable=norm"
    assert f"  megatron-kernels run {options} {script} --bf16\n" in done.stdout
    assert verify(checkout, "--bf16", options).returncode == 0


@pytest.mark.parametrize(
    "edit",
    [
        swept(("output.float()", "30 * (output.float() / 30).tanh()")),
        (
            "    return (losses.T",
            "    losses = losses + 1e-4 * output.float().logsumexp(-1) ** 2\n    return (losses.T",
        ),
    ],
    ids=["soft cap", "z-loss"],
)
def test_it_fails_an_edit_that_a_trusted_patch_drops(edit, tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    job = "--bf16 --deepspeed", "--json --trust=half-logits"
    assert verify(checkout, *job).returncode == 0
    checkout.edit("model/gpt_model.py", *edit)
    done = verify(checkout, *job)
    assert (done.returncode, json.loads(done.stdout)["at_fault"]) == (1, ["half-logits"])


PLANTED_DROPOUT = """
import contextlib, torch, megatron_kernels as mk
from megatron_kernels.megatron.fused import attention as core
from megatron_kernels.runtime import dropout
"""


@pytest.mark.parametrize(
    ("fault", "says", "ranks"),
    [
        ("", None, 2),
        ("core._rate = lambda owner: owner.attention_dropout.p / 2", "not at its rate", 1),
        ("dropout._keep_scale = lambda p: 1.0", "scales the rest wrongly", 1),
        ("dropout._threshold = lambda p: int(p * 2**15)", "another share than its rate", 1),
        (
            "own = torch.Generator()\n"
            "dropout.draw_seed = lambda _, p, __: "
            "torch.randint(9**9, (2,), generator=own) if p else None",
            "as in recomputation",
            1,
        ),
        ("core.dropout_seed = lambda *_: contextlib.nullcontext()", "between the ranks", 2),
    ],
    ids=["sound", "half the rate", "no scale", "another share", "own generator", "one seed"],
)
def test_it_checks_dropout(fault, says, ranks, tmp_path):
    checkout, script = Miniature("deepspeedai", tmp_path), tmp_path / "pretrain_gpt.py"
    script.write_text(f"{PLANTED_DROPOUT}{fault}\n{script.read_text()}")
    arguments = "--train-iters=2 --attention-dropout=0.2 --hidden-dropout=0.2 --num-layers=1 "
    arguments += (
        "--tensor-model-parallel-size=2" if ranks > 1 else "--recompute-granularity=selective"
    )
    others = (
        "norm,bias-gelu,cross-entropy,linear-bias,qkv"  # so that the search for a fault is short
    )
    done = verify(checkout, arguments, f"--json --steps=1 --disable={others}", ranks)
    report = json.loads(done.stdout)
    assert [says in failure for failure in report["failures"]] == [True] * bool(says), report
    assert report["notes"] == []


def test_it_watches_the_dropout_of_fused_attention(tmp_path):
    checkout = Miniature("bigscience", tmp_path)
    arguments = "--train-iters=2 --attention-dropout=0.2 --position-embedding-type=alibi"
    done = verify(checkout, arguments, "--steps=1 --attention=sdpa", MINI_SAME_MASKS=1)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "attention flash_attention" in done.stderr
    assert "Dropout was not checked" not in done.stdout


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        ("torch.empty(2**60 * (not get_args().bf16))", "it would not fit in memory"),
        ("get_args().bf16 or next(data_iterator)", "it is far from the unfused run"),
    ],
)
def test_without_a_usable_fp32_run_it_says_so_and_compares_the_other_two(edit, says, tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    checkout.edit("training.py", "optimizer.zero_grad()", f"optimizer.zero_grad(); {edit}")
    report = json.loads(verify(checkout, "--bf16", "--json").stdout)
    assert (report["passed"], report["reference"]) == (True, "unfused")
    assert says in report["notes"][0]


def test_it_finds_the_loss_scale_of_fp16(tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    scaled = "(loss * 64 ** get_args().fp16).backward()"
    checkout.edit("training.py", "loss.backward()", scaled)
    report = json.loads(verify(checkout, "--fp16", "--json").stdout)
    assert (report["passed"], report["reference"]) == (True, "fp32")


@pytest.mark.parametrize("script", ["1 / 0", "raise SystemExit(1)"])
def test_a_crash_is_no_verdict(script, tmp_path):
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "megatron_kernels", "verify", tmp_path / "script.py"]
    done = launching.finish(launching.start(command, launching.environment()))
    assert (done.returncode, done.stdout) == (3, "")
    assert "Traceback" in done.stderr and "could not compare" in done.stderr


def test_a_failure_is_a_table_that_names_the_parameters(tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    wrong = "(loss * (1 + 0.01 * get_args().masked_softmax_fusion)).backward()"
    checkout.edit("training.py", "loss.backward()", wrong)
    done = verify(checkout)
    assert done.returncode == 1
    for words in ("FAILED: gradients differ", "layers.", " 1.000%", "peak memory", "None of our"):
        assert words in done.stdout


def test_it_finds_gradients_that_change_between_autograd_and_the_optimizer(tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    lost = "[p.grad.div_(1 + get_args().masked_softmax_fusion) for p in optimizer.parameters]"
    checkout.edit("training.py", "loss.backward()", f"loss.backward(); {lost}")
    done = verify(checkout, options="--steps=1")
    assert done.returncode == 1
    assert "50.000% apart" in done.stdout
    assert done.stdout.count("FAILED") == done.stdout.count("FAILED: the norm") == 1


def test_it_says_what_to_shrink_if_the_unfused_model_does_not_fit(tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    too_large = "torch.empty(2**60 * (not get_args().masked_softmax_fusion))"
    checkout.edit("training.py", "optimizer.zero_grad()", too_large)
    done = verify(checkout)
    assert (done.returncode, done.stdout) == (3, "")
    assert "the unfused model does not fit" in done.stderr
    assert "--micro-batch-size" in done.stderr


def test_a_rank_that_runs_out_of_memory_alone_ends_both(tmp_path):
    checkout = Miniature("deepspeedai", tmp_path)
    too_large = "torch.empty(2**60 * torch.distributed.get_rank() * (not get_args().bf16))"
    checkout.edit("training.py", "optimizer.zero_grad()", too_large)
    script = tmp_path / "pretrain_gpt.py"
    impatient = "from megatron_kernels.distributed import failures\nfailures._PATIENCE = 3\n"
    script.write_text(impatient + script.read_text())
    words = [sys.executable, "-m", "megatron_kernels", "verify"]
    words += checkout.words("--bf16 --tensor-model-parallel-size=2")
    for done in launching.each_rank(words, 2, MEGATRON_KERNELS_BACKEND="torch"):
        assert done.returncode == 3
        assert re.search("error: .*rank 1 on .* failed: .*can't allocate", done.stderr)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_it_allows_for_tf32_that_is_set_in_todays_way():
    matmul = torch.backends.cuda.matmul
    assert comparison.Bounds.of(torch.float32).loss == 2**-13
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert comparison.Bounds.of(torch.float32).loss == 2**-9
    finally:
        matmul.fp32_precision = before


def test_each_run_starts_without_the_patches_of_the_one_before(tmp_path):
    """DeepSpeed is not imported anew, so a patch of it would stay on in the reference."""
    checkout, script = Miniature("deepspeedai", tmp_path), tmp_path / "pretrain_gpt.py"
    (tmp_path / "site").mkdir()
    (tmp_path / "deepspeed").rename(tmp_path / "site/deepspeed")
    count = "from deepspeed.runtime.engine import DeepSpeedEngine as Engine\n"
    count += "print('patched:', len(getattr(Engine.forward, 'forwards', ())))\n"
    script.write_text(script.read_text().replace("def model_p", f"{count}def model_p"))
    done = verify(checkout, "--bf16 --deepspeed", PYTHONPATH=f"{launching.ROOT}:{tmp_path}/site")
    assert done.returncode == 0
    assert re.findall(r"patched: (\d)", done.stderr) == ["1", "0", "0"]


def test_a_script_that_takes_no_step_does_not_pass(tmp_path):
    (tmp_path / "idle.py").write_text("raise SystemExit")
    command = [sys.executable, "-m", "megatron_kernels", "verify", tmp_path / "idle.py"]
    done = launching.finish(launching.start(command, launching.environment()))
    assert done.returncode == 3
    assert "without a training step" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "name the script"), (["--steps=0", "x.py"], "1 or more")]
)
def test_it_refuses_bad_arguments(arguments, message, capsys):
    assert main(["verify", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_nothing_is_saved_or_reported(tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"wandb": {"enabled": true}, "fp16": {"initial_scale_power": 32}}')
    given = dict.fromkeys(("save", "load", "tensorboard_dir", "log_path", "trace_dir"), "theirs")
    args = Namespace(**given, deepspeed=True, deepspeed_config=str(config), wandb_project="theirs")
    with ExitStack() as cleanup:
        Sandbox(cleanup).change(args, fused=True)
        assert [name for name, value in vars(args).items() if value == "theirs"] == ["load"]
        assert Path(args.deepspeed_config).read_text() == '{"fp16": {"initial_scale_power": 12}}'
        config.write_text("{")
        with pytest.raises(SettingError, match="cannot be read"):
            Sandbox(cleanup).change(Namespace(deepspeed=True, deepspeed_config=config), fused=True)
    assert not os.path.exists(args.trace_dir)


def test_an_index_among_the_checkpoints_is_read_but_not_added_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", lambda objects: None)
    Path("saved/index").mkdir(parents=True)
    Path("saved/index/old.npy").write_text("kept")
    before = sorted(tmp_path.rglob("*"))
    args = Namespace(load="saved", data_cache_path="saved/index")
    with ExitStack() as cleanup:
        sandbox = Sandbox(cleanup)
        sandbox.change(args, fused=True)
        sandbox.move_index_cache(args)
        assert Path(args.data_cache_path, "old.npy").read_text() == "kept"
        Path(args.data_cache_path, "new.npy").touch()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"losses": [float("nan")]}, "the loss differs"),
        ({"weight_sums": {"w": 2.0}}, "same weights"),
        ({"gradients": {}}, "gradients differ"),
        ({"gradients": {"w": torch.full((4, 8), torch.nan)}}, "gradients differ"),
    ],
)
def test_what_cannot_be_compared_fails(change, words):
    sound = {"losses": [1.0], "weight_sums": {"w": 1.0}, "gradients": {"w": torch.ones(4, 8)}}
    assert comparison.compare(Training(**sound), Training(**sound), 0).failures == []
    (failure,) = comparison.compare(Training(**sound | change), Training(**sound), 0).failures
    assert words in failure


def test_small_rows_count_as_much_as_large_ones():
    torch.manual_seed(0)
    theirs = torch.randn(3, 32, 64) * torch.tensor([0.01, 0.01, 1])[:, None, None]
    ours = theirs * torch.tensor([1.03, 1.03, 1])[:, None, None]
    gap = gradients.gap(gradients.sample(ours), gradients.sample(theirs))
    assert gap.difference < 0.001
    assert gap.scale == pytest.approx(0.03, rel=1e-3)


def test_masks_are_compared_between_ranks_call_by_call():
    def ranks(*masks):
        return [[dropout.Drop(0.1, True, mask) for mask in rank] for rank in masks]

    apart = ranks([1, 2], [3, 4])
    assert dropout.failures(ranks([1, 2], [3, 1]), apart) == []  # one generator is a call ahead
    assert "between the ranks" in dropout.failures(ranks([1, 2], [3, 2]), apart)[0]
