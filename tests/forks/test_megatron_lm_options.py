"""Megatron-LM obeys each option that it accepts, or stops; and its checkpoints resume."""

import contextlib
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from distributed import launching
from forks.test_megatron_core import core  # noqa: F401
from forks.test_megatron_lm import everywhere
from forks.test_real_packages import folders

from megatron_kernels.errors import SettingError
from megatron_kernels.megatron.core import ignored, masks
from megatron_kernels.megatron.patching import Options, Session, conventions

# ruff: noqa: F811
pytestmark = pytest.mark.toolchain
MODEL = (
    "--normalization=RMSNorm --position-embedding-type=rope --disable-bias-linear "
    "--init-method-std=0.15 --eval-iters=0 --micro-batch-size=4"
)
DOCUMENTS, WINDOW = "--reset-attention-mask", "--window-size=4,0"
LLAMA_3 = "--use-rope-scaling --rope-scaling-factor=32"
CLAMP = "--activation-func-clamp-value=0.5"
EXPERT = "--num-experts=1 --moe-router-topk=1 --moe-router-pre-softmax"  # 0.21 clamps only those
MASKS = [
    f"--bf16 {WINDOW}",  # in 16 bits, core would take its causal kernel
    f"--bf16 {DOCUMENTS}",
    f"{DOCUMENTS} {WINDOW} --window-attn-skip-freq=2",
    f"{DOCUMENTS} --no-create-attention-mask-in-dataloader --recompute-activations",
    "--window-size=4,2 --no-create-attention-mask-in-dataloader",
]


def assert_obeyed(results, jobs):
    """Leaving an option out would move the losses many times as far as they are off."""
    for result, (arguments, _) in zip(results, jobs, strict=True):
        seen = result.ranks[0]
        assert seen["status"] == 0, f"{arguments}\n{result.errors[-3000:]}"
        bound = 0.1 * seen["effect"] if "--bf16" in arguments else min(1e-4, 0.02 * seen["effect"])
        assert seen["error"] < bound, (arguments, seen)


def as_given(*jobs):
    return [(each if "geglu" in each else f"--swiglu {each}", each) for each in jobs]


@everywhere
def test_masks_hold_without_our_kernels(lm, source):
    jobs = as_given(*MASKS)
    assert_obeyed(lm(source).train_many(jobs, MODEL, options="--disable=kernels", steps=1), jobs)


@everywhere
def test_the_code_that_runs_in_place_of_a_fusion_obeys_its_option(lm, source):
    jobs = as_given(
        f"--bf16 --fp32-residual-connection {WINDOW}",
        *MASKS[2:],
        LLAMA_3,
        "--rotary-seq-len-interpolation-factor=2 --rotary-interleaved",
        f"{CLAMP} {EXPERT}",
        f"--quick-geglu --no-bias-gelu-fusion {CLAMP} --glu-linear-offset=1",
        "--glu-linear-offset=1 --no-bias-swiglu-fusion",
        f"--softmax-type=off-by-one {DOCUMENTS}",
        f"--softmax-type=learnable {WINDOW}",
        *["--attn-logit-softcapping=2 --apply-query-key-layer-scaling"] * (source == "package"),
        *["--use-mup --mup-base-hidden-size=32"] * (source in ("package", "Megatron-LM")),
        *[CLAMP] * (source != "package"),
    )
    results = lm(source).train_many(jobs, MODEL, options="--attention=auto", steps=1)
    assert_obeyed(results, jobs)
    assert results[0].ranks[0]["residual"] == "torch.float32"


@everywhere
def test_what_cannot_be_obeyed_stops_before_the_first_step(lm, source):
    refused = {
        "--apply-residual-connection-post-layernorm": "ignores --apply-residual",
        CLAMP: "without --swiglu",
    }
    results = lm(source).train_many([(each, None) for each in refused], MODEL)
    for result, words in zip(results, refused.values(), strict=True):
        assert result.ranks[0]["status"] and words in result.errors and not len(result.losses)


@everywhere
@pytest.mark.parametrize("form", ["torch", "torch_dist"])
def test_the_rope_factor_and_the_clamp_follow_the_weights(lm, source, form, tmp_path):
    model = f"{MODEL} --swiglu {EXPERT} --ckpt-format={form} --override-opt_param-scheduler"
    both, load = f"{LLAMA_3} {CLAMP}", f"--train-iters=2 --load={tmp_path}/first"
    save = f"--save-interval=1 --save={tmp_path}"
    jobs = [
        (f"{both} {save}/first", both),
        (f"{load} --use-rope-scaling --use-checkpoint-args", both),
        (f"--pretrained-checkpoint={tmp_path}/first {save}/second", both),
        (f"--load={tmp_path}/second --finetune", both),
        (f"{load} --use-rope-scaling --rope-scaling-factor=8", None),
    ]
    *followed, refused = lm(source).train_many(jobs, model, steps=1)
    assert_obeyed(followed, jobs[:-1])
    assert "as the checkpoint records" in followed[1].output
    assert (
        refused.ranks[0]["status"]
        and "trained with Llama 3's rotary scaling by 32" in refused.errors
    )


@everywhere
def test_a_checkpoint_with_no_record_computes_as_it_did(lm, source, tmp_path):
    model = f"{MODEL} --swiglu {EXPERT} {LLAMA_3} {CLAMP} --override-opt_param-scheduler"
    model += f" --save-interval=1 --save={tmp_path} --load={tmp_path}"
    asked = f"{LLAMA_3} {CLAMP}"
    as_ever = asked if source == "package" else "--use-rope-scaling"
    for options, jobs in [
        ("--disable=model-options", [("--train-iters=1", as_ever)]),
        ("", [("--train-iters=2", as_ever), ("--train-iters=3", as_ever)]),
        *[("--enable=given-options", [("--train-iters=4", asked)])] * (source != "package"),
    ]:
        assert_obeyed(lm(source).train_many(jobs, model, options=options), jobs)


@everywhere
@pytest.mark.parametrize(("form", "apex"), [("torch", ""), ("torch_dist", ""), ("torch", "apex")])
def test_an_offloaded_optimizer_resumes_exactly(lm, source, form, apex, tmp_path):
    model = (
        f"{MODEL} --bf16 --ckpt-format={form} --use-distributed-optimizer --optimizer-cpu-offload "
        "--use-precision-aware-optimizer --optimizer-offload-fraction=0.5 --save-interval=3"
    )
    jobs = ["", f"--save={tmp_path} --exit-interval=3", f"--load={tmp_path}"]
    options = {"steps": 7, "beside": apex and [*folders(apex)]}
    whole, _, resumed = results = lm(source).train_many([(x, None) for x in jobs], model, **options)
    for each in results:
        assert each.ranks[0]["status"] == 0, each.errors[-3000:]
    assert whole.losses[-1] < whole.losses[0]
    # Megatron-LM 0.16 logs the mean of its first two steps as the second one's loss.
    assert torch.equal(resumed.losses[[0, 2, 3]], whole.losses[[3, 5, 6]])


@everywhere
def test_a_failed_load_exits_with_1(lm, source, tmp_path):
    for name, tracker in (("cut", "1"), ("garbled", "?")):
        (file := tmp_path / name / "iter_0000001/mp_rank_00/model_optim_rng.pt").parent.mkdir(
            parents=True
        )
        file.write_bytes(b"PK")
        (tmp_path / name / "latest_checkpointed_iteration.txt").write_text(tracker)
    jobs = {
        f"--load={tmp_path}/cut": "no checkpoint was loaded",
        f"--load={tmp_path}/garbled": "no checkpoint was loaded",
        f"--load={tmp_path}/none --exit-on-missing-checkpoint": "SystemExit",
        f"--load={tmp_path}/dense --finetune {EXPERT}": "such as decoder.layers.0.mlp",
    }
    save = f"--save={tmp_path}/dense --save-interval=1"
    every = [(each, None) for each in (save, *jobs)]
    results = lm(source).train_many(every, f"{MODEL} --ckpt-format=torch", steps=1)
    for result, words in zip(results[1:], jobs.values(), strict=True):
        assert result.ranks[0]["status"] == 1 and words in result.errors, result.errors[-2000:]


def test_core_alone_keeps_its_masks_and_sums_right_on_two_ranks(core):
    script = Path(__file__).with_name("with_core_fixes.py")
    command = [*launching.launcher("forked", 2), "megatron_kernels", "run", "--disable=kernels"]
    paths = ":".join(map(str, filter(None, (launching.ROOT, core))))
    launching.run([*command, script], PYTHONPATH=paths)


@pytest.mark.parametrize("stages", [(3, None), (2, 2)])
def test_documents_are_refused_where_a_stage_gets_no_mask(stages):
    sizes = ("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size")
    args = Namespace(reset_attention_mask=True, **dict(zip(sizes, stages, strict=True)))
    with pytest.raises(SettingError, match="documents would see each other"):
        masks._validate(Session(Options()), lambda args: args, args)


def test_transformer_engine_is_made_to_read_the_documents_mask(lm):
    """Its fused kernels cannot run here, so this asks it which ones it would still choose."""
    jobs = [(f"{DOCUMENTS} --no-create-attention-mask-in-dataloader", None)]
    debug = {"NVTE_DEBUG": 1, "NVTE_DEBUG_LEVEL": 2}
    (result,) = lm("package").train_many(jobs, MODEL, steps=1, beside=[*folders("te")], **debug)
    assert result.ranks[0]["status"] == 0, result.errors[-3000:]
    assert "'attn_mask_type': 'arbitrary'" in result.errors + result.output


@pytest.mark.fork
def test_the_record_is_read_from_megatron_fsdps_checkpoint(lm, tmp_path):
    model = f"{MODEL} --use-megatron-fsdp --data-parallel-sharding-strategy=optim_grads_params"
    model += " --use-distributed-optimizer --ckpt-format=fsdp_dtensor --save-interval=1"
    model += " --calculate-per-token-loss"  # gloo has no weighted sum
    model += f" --save={tmp_path} --load={tmp_path} --override-opt_param-scheduler {LLAMA_3}"
    job = {"CUDA_DEVICE_MAX_CONNECTIONS": 8}
    lm("Megatron-LM-0.16").train(f"{model} --exit-interval=1", steps=2, **job)
    resumed = lm("Megatron-LM-0.16").train(model, steps=2, **job)
    unbroken = lm("Megatron-LM-0.16").train(f"{model} --load={tmp_path}/none", steps=2, **job)
    assert resumed.gradient_norms.tolist() == unbroken.gradient_norms[1:].tolist()
    assert "scaling by 32, as the checkpoint records" in ", ".join(resumed.summary("model"))


@pytest.mark.parametrize(("record", "is_refused"), [({"rope-factor": 32}, False), (None, True)])
def test_a_local_checkpoint_must_fit_the_model_that_was_built(record, is_refused):
    args, saved = Namespace(num_layers=1, hidden_size=8), Namespace()
    options = ignored._Options(session := Session(Options(), {ignored.ANEW}), lambda: args)
    options._record = conventions.Record(session, args, lambda: None)
    assert options._settle("rope-factor", args, 32, 8) == 32
    if record:
        conventions.write(saved, record)
    refusal = pytest.raises(SettingError, match="Give --rope-scaling-factor 8")
    with refusal if is_refused else contextlib.nullcontext():
        options.check_loaded(lambda _: None, saved)
