"""Megatron beside the real Python code of Transformer Engine and apex, as in users' images.

Only their compiled extensions are replaced, by the plain torch in `compiled/`. Tests marked
`fork` need these beside the forks' checkouts:

    transformer-engine-2.8          what `pip install --no-deps --target` makes of that release
    apex-1.10, apex-1.11            ROCm's releases, as pip installs them with no extension built
    ROCm-2026, OpenEuroLLM-69f3d26  those forks of Megatron-LM
"""

import functools
import json
from pathlib import Path

import pytest
import toolchains
from distributed import launching
from forks.conftest import checkout
from forks.megatron_lm import LLAMA, run_script
from forks.training import GPT_KERNELS, ON_GPU, assert_follows

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(ON_GPU, reason="a GPU's own packages serve the other tests"),
]
_COMPILED = Path(__file__).with_name("compiled")
SAME_WEIGHTS = f"{LLAMA} --use-cpu-initialization"  # whichever modules the model is made of
TENSOR = "--tensor-model-parallel-size=2"
LINEAR = "--enable=linear-cross-entropy"
LOSS_KERNELS = {"cross_entropy_forward", "cross_entropy_backward"}
LUMI_FULL, LUMI_PLUS = "apex-1.10", "transformer-engine-2.8 apex-1.10"
ENGINE = "Transformer Engine runs the attention"
on_fork = functools.partial(pytest.param, marks=pytest.mark.fork)


def folders(packages):
    """Yields the toolchains' "te" and "apex", apex's extensions for "built", or else a checkout."""
    for name in packages.split():
        if name == "built":
            yield _COMPILED / "of_apex"
        else:
            yield toolchains.require(name) if name in ("te", "apex") else checkout(name)
    yield _COMPILED


@pytest.fixture(scope="module")
def train(lm):
    @functools.cache
    def train(source, packages, arguments, **options):
        beside = [*folders(packages)] if packages else ()
        return lm(source).train(arguments, beside=beside, **{"steps": 3, **options})

    return train


def test_the_tests_own_extensions_train_what_core_does_by_itself(train):
    engine = train("package", "te apex built", SAME_WEIGHTS, command=None)
    assert_follows(engine, train("package", "", SAME_WEIGHTS, command=None), "fp32")


@pytest.mark.parametrize(
    ("source", "packages"),
    [
        ("package", "te"),
        on_fork("package", "te apex built"),
        on_fork("Megatron-LM", LUMI_PLUS),
        on_fork("ROCm-2026", LUMI_PLUS),
    ],
)
def test_what_transformer_engine_leaves_to_core_is_fused(train, source, packages):
    ours = train(source, packages, SAME_WEIGHTS)
    assert_follows(ours, train(source, "", SAME_WEIGHTS, command=None), "fp32")
    assert ours.kernels == LOSS_KERNELS | {
        "activation_forward",
        "activation_backward",
        "dropout_add_forward",
    }
    assert {*ours.summary("fused")} - {"accumulation"} == {"cross-entropy", "dropout-add", "swiglu"}
    assert ours.summary("others") == [ENGINE, "norms", "linear layers", "optimizer"]
    assert "--no-rope-fusion takes ours" in ", ".join(ours.summary("not used"))
    assert "megatron-kernels: " not in ours.errors


def test_flags_that_switch_a_fusion_off_or_on_beside_it_are_honoured_and_named(train):
    flags = "--no-rope-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion"
    ours = train("package", "te apex built", f"{SAME_WEIGHTS} {flags}")
    assert_follows(ours, train("package", "", SAME_WEIGHTS, command=None), "fp32")
    assert ours.kernels == LOSS_KERNELS | {"rotary"}
    assert {*ours.summary("not used")} == {
        "swiglu: --no-bias-swiglu-fusion",
        "dropout-add: --no-bias-dropout-fusion",
        "linear-cross-entropy: the logits fit in 1/16 of the device's memory",
    }


def test_transformer_engine_installed_but_not_chosen(train):
    ours = train("package", "te apex", f"{SAME_WEIGHTS} --transformer-impl=local")
    assert_follows(ours, train("package", "", SAME_WEIGHTS, command=None), "fp32")
    assert ours.kernels >= LOSS_KERNELS | {"softmax_backward", "norm_backward"}
    assert ENGINE not in ours.summary("others")


def test_sdpa_is_refused_where_transformer_engine_attends(train):
    refused = train("package", "te", "", options="--attention=sdpa", status=2)
    assert "the attention is Transformer Engine's" in " ".join(refused.errors.split())


@pytest.mark.parametrize(
    ("source", "packages"),
    [
        ("package", "apex"),
        ("package", "apex built"),
        on_fork("Megatron-LM", "apex-1.11"),
        on_fork("ROCm-2026", LUMI_FULL),
    ],
)
def test_a_llama_trains_beside_apex(train, source, packages):
    ours = train(source, packages, f"{SAME_WEIGHTS} --use-distributed-optimizer")
    assert_follows(ours, train(source, "", SAME_WEIGHTS, command=None), "fp32")
    assert ours.kernels >= LOSS_KERNELS | {"norm_backward", "activation_backward"}
    assert "optimizer" not in ours.summary("fused")  # as torch's Adam would be, without apex
    assert ("apex" in ours.summary("fixes")) == ("built" not in packages)


def assert_verified(result):
    report = json.loads(result.output)
    assert (report["passed"], report["reference"], report["notes"]) == (True, "fp32", [])
    assert report["fused"]["launches"] > 0 == report["unfused"]["launches"]


@pytest.mark.parametrize(
    ("source", "packages", "ranks", "arguments"),
    [
        ("package", "te apex", 2, f"{LLAMA} --attention-backend=unfused"),
        ("package", "apex built", 1, "--hidden-dropout=0.1"),
        on_fork("Megatron-LM", LUMI_PLUS, 1, "--hidden-dropout=0.1 --attention-dropout=0.1"),
        on_fork("Megatron-LM", LUMI_PLUS, 2, f"{LLAMA} --sequence-parallel"),
        on_fork("Megatron-LM", LUMI_FULL, 1, LLAMA),
        on_fork("Megatron-LM", LUMI_FULL, 2, ""),
    ],
)
def test_verify_passes(train, source, packages, ranks, arguments):
    arguments = f"--bf16 {arguments} {TENSOR * (ranks == 2)}"
    result = train(
        source, packages, arguments, command="verify", options="--json --steps=2", ranks=ranks
    )
    assert_verified(result)


def test_neither_package_keeps_anything_from_one_run_of_verify():
    run_script(
        "between_runs.py", ":".join(map(str, [toolchains.require("core"), *folders("te apex")]))
    )


@pytest.mark.fork
@pytest.mark.parametrize("packages", [LUMI_FULL, LUMI_PLUS])
def test_two_tensor_parallel_ranks_train(train, packages):
    model = f"{SAME_WEIGHTS} {TENSOR}"
    ours = train("Megatron-LM", packages, model, ranks=2)
    assert_follows(ours, train("Megatron-LM", "", model, command=None, ranks=2), "fp32")
    assert ours.kernels >= LOSS_KERNELS


@pytest.mark.fork
@pytest.mark.parametrize(("apex", "ranks"), [("apex-1.10", 1), ("apex-1.11", 2)])
def test_lumis_fork_trains_and_passes_verify_beside_an_unbuilt_apex(fork, apex, ranks):
    paths = f"{launching.ROOT}:{checkout(apex)}"
    train = functools.partial(
        fork("TurkuNLP").train, TENSOR * (ranks == 2), ranks=ranks, steps=3, PYTHONPATH=paths
    )
    assert train().kernels >= GPT_KERNELS
    assert_verified(train(command="verify", options="--json --steps=2"))


def test_a_hybrid_model_gets_the_linear_loss(train):
    model = f"{LLAMA} --hybrid-layer-pattern=*-"
    ours = train("package", "te apex built", model, options=LINEAR)
    assert_follows(ours, train("package", "te apex built", model, command=None), "fp32")
    assert "linear-cross-entropy" in ours.summary("fused")
    assert not ours.ranks[0]["logits"]


@pytest.mark.fork
def test_rocms_swiglu_is_left_to_transformer_engine_on_request(train):
    ours = train("ROCm-2026", LUMI_PLUS, LLAMA, USE_TE_SWIGLU=1)
    assert "swiglu: USE_TE_SWIGLU=1 gives it to Transformer Engine" in ours.summary("not used")
    assert "activation_forward" not in ours.kernels


@pytest.mark.fork
@pytest.mark.parametrize(
    ("ranks", "options", "arguments"),
    [(1, "", "--cross-entropy-loss-fusion"), (2, "", ""), (2, LINEAR, "")],
)
def test_openeurollms_z_loss_and_cap_are_fused(train, ranks, options, arguments):
    model = f"{LLAMA} --output-z-loss-coeff=0.1 --final-logit-softcapping=2 {TENSOR * (ranks == 2)}"
    run = functools.partial(train, "OpenEuroLLM-69f3d26", ranks=ranks)
    ours = run(LUMI_PLUS, f"{model} {arguments}", options=options)
    theirs = run("transformer-engine-2.8 apex built", f"{model} {arguments}", command=None)
    assert_follows(ours, theirs, "fp32")
    assert any(name.startswith("cross_entropy") for name in ours.kernels)
    assert bool(ours.ranks[0]["logits"]) != bool(options)
    assert "megatron-kernels: " not in ours.errors


@pytest.mark.fork
def test_megatron_fsdp_trains_with_neither_package(train):
    sharded = (
        "--use-megatron-fsdp --data-parallel-sharding-strategy=optim_grads_params "
        "--use-distributed-optimizer --ckpt-format=fsdp_dtensor"
    )
    ours = train("Megatron-LM", "", f"{LLAMA} --bf16 {sharded}", CUDA_DEVICE_MAX_CONNECTIONS=8)
    assert_follows(ours, train("Megatron-LM", "", f"{LLAMA} --bf16", command=None))
