"""A wrong kernel stops `run` before the model first calls it."""

import re
import sys

import pytest
import torch
from distributed import launching
from forks.miniature import BACKEND, Miniature, largest_error
from op_checks import swept
from torch.utils.checkpoint import checkpoint

import megatron_kernels as mk
from megatron_kernels import ops
from megatron_kernels.checks import calls
from megatron_kernels.megatron.patching import Options, Session
from megatron_kernels.ops import permute, qkv, token_chunks, weighted_gate
from megatron_kernels.ops.activation import ActivationBackward
from megatron_kernels.ops.norm import NormForward
from megatron_kernels.runtime import kernel

# The kernel is given a wrong epsilon, on the last rank only. The formula is not.
PLANTED = """
import os, runpy
from megatron_kernels.distributed import failures
failures._PATIENCE = 3
from megatron_kernels.ops.norm import NormForward
launch = NormForward.launch
if os.environ["RANK"] == "1":
    NormForward.launch = lambda call, *rest: launch(call._replace(eps=1.0), *rest)
runpy.run_path(os.path.join(os.path.dirname(__file__), "pretrain_gpt.py"), run_name="__main__")
"""


def test_a_kernel_that_is_wrong_on_one_of_two_ranks_stops_both(tmp_path):
    mini = Miniature("bigscience", tmp_path)
    mini.edit("training.py", "    norm = optimizer.step()", "    norm = print('a step')")
    (tmp_path / "planted.py").write_text(PLANTED)

    def run(options=""):
        words = mini.words("--bf16 --tensor-model-parallel-size=2", options, "planted.py")
        command = [sys.executable, "-m", "megatron_kernels", "run", *words]
        return launching.each_rank(command, 2, MEGATRON_KERNELS_BACKEND=BACKEND)

    for done in run():
        assert done.returncode == 1 and "a step" not in done.stdout
        named = f"rank 1 on .*backend {BACKEND}.*norm_forward.*`--disable norm`.*kernels report"
        assert re.search(named, done.stderr)
    assert [done.stdout.count("a step") for done in run("--disable=norm")] == [1, 1]


def test_it_changes_no_result(tmp_path):
    mini, arguments = (
        Miniature("deepspeedai", tmp_path),
        "--attention-dropout=0.2 --hidden-dropout=0.2",
    )
    checked, unchecked = (mini.train(arguments, o) for o in ("", "--disable=startup-check"))
    assert largest_error(checked, unchecked) == 0
    assert checked.ranks[0]["launches"] == unchecked.ranks[0]["launches"]


def real_calls(dtype):
    """Yields the calls of a model of real widths: a name, the op, and its arguments."""

    def tensor(*shape):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    x, w, words = tensor(9, 2, 2048), tensor(2048), torch.zeros(9, 2, dtype=torch.int64)
    mask, table = torch.zeros(1, 1, 9, 4096, dtype=torch.bool), tensor(9, 1, 1, 128).detach()
    softmax = {"scale": 96, "causal": True, "dropout_p": 0.1}
    yield "softmax", mk.scaled_masked_softmax, (tensor(1, 2, 9, 4096), mask), softmax
    yield "norm", mk.layer_norm, (x, 2048, w, w), {"memory_efficient": True}
    yield "bias-gelu", mk.bias_gelu, (tensor(9, 2, 2752), tensor(2752)), {}
    yield "swiglu", mk.swiglu, (tensor(9, 2, 5504), None), {}
    yield "dropout-add", mk.bias_dropout_add, (x, w, x, 0.1, True), {}
    yield "dropout-add-norm", mk.bias_dropout_add_rms_norm, (x, w, x, 0.1, True), {"weight": w}
    yield "loss", mk.vocab_parallel_cross_entropy, (tensor(9, 2, 25152), words), {"group": "any"}
    yield "linear", mk.linear_cross_entropy, (x, tensor(3000, 2048), words), {}
    yield "rotary", mk.rotary_embedding, (tensor(9, 2, 4, 128), table, table), {}
    heads = tensor(9, 2, 2, 6 * 128), 4, table.float(), table.float(), tensor(128), tensor(128)
    yield "qk-norm", mk.split_qkv, heads, {}
    yield "expert-swiglu", mk.weighted_gated_activation, (tensor(19, 1536), tensor(19)), {}
    routing_map, probs = torch.ones(19, 128, dtype=torch.bool), tensor(19, 128)
    yield "permute", mk.permute_tokens, (tensor(19, 2048), routing_map, 19 * 128, probs), {}
    yield "unpermute", mk.unpermute_tokens, (tensor(19, 1024), routing_map.int(), None), {}
    promise = {"token_weights": torch.ones(9, 2), "broken_promises": torch.tensor(0)}
    yield "promised", mk.linear_cross_entropy, (x, tensor(1000, 2048), words), promise


@pytest.fixture
def faults(fresh_instances):
    def find(dtype, only=None):
        session, found = Session(Options()), set()
        for name, op, args, kwargs in real_calls(dtype):
            try:
                if only is None or name in only:
                    session.check(name, op, *args, **kwargs)
            except mk.MegatronKernelsError as error:
                found.add(re.search("`--disable (.*?)`", str(error))[1])
        return found

    with mk.use_backend(BACKEND):
        yield find


@pytest.mark.parametrize("dtype", [torch.bfloat16, *map(swept, [torch.float16, torch.float32])])
def test_sound_kernels_pass(faults, dtype, monkeypatch):
    launches, run = [], kernel.Instance.run
    monkeypatch.setattr(kernel.Instance, "run", lambda *args: launches.append(run(*args)))
    counts = ops.launch_counts.copy()
    assert faults(dtype) == set()
    assert len(launches) >= 18 and ops.launch_counts == counts


def test_a_check_inside_a_recomputed_layer_is_unseen_by_it():
    session, x = Session(Options()), torch.randn(3, 2, 16, requires_grad=True)
    with mk.use_backend(BACKEND):
        y = checkpoint(lambda x: session.run("", mk.swiglu, x.exp()), x, use_reentrant=False)
        gradients = (torch.autograd.grad(each.sum(), x) for each in (y, mk.swiglu(x.exp())))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("op", "spoil", "fusions"),
    [
        (NormForward, lambda y, *_: y.mul_(1.02), {"norm"}),
        (NormForward, lambda y, *_: y[-1, -1, -1].fill_(torch.nan), {"norm"}),
        (ActivationBackward, lambda dx, *_: dx[0, 0, :8].fill_(8), {"bias-gelu", "swiglu"}),
    ],
    ids=["2% too large", "one NaN", "one vector unwritten"],
)
def test_a_small_fault_is_found_in_bf16(faults, op, spoil, fusions, monkeypatch):
    plant(monkeypatch, op, "launch", spoil)
    assert faults(torch.bfloat16) == fusions


def plant(monkeypatch, op, method, spoil):
    launch = getattr(op, method)

    def wrong(call, launcher, *outputs):
        launch(call, launcher, *outputs)
        if launcher is not None:  # or the formula ran
            spoil(*outputs)

    monkeypatch.setattr(op, method, wrong)


@pytest.mark.parametrize(
    ("op", "method", "output", "fusions"),
    [
        (qkv.SplitQkvForward, "launch", 1, {"qk-norm"}),
        (qkv.SplitQkvBackward, "launch", 2, {"qk-norm"}),
        (weighted_gate.WeightedGateForward, "launch", 0, {"expert-swiglu"}),
        (weighted_gate.WeightedGateBackward, "launch", 1, {"expert-swiglu"}),
        (permute.ListPlaces, "fill", 1, {"permute"}),
        (permute.SpreadTokens, "launch", 0, {"permute", "unpermute"}),
        (permute.CollectTokens, "launch", 0, {"permute", "unpermute"}),
        (token_chunks.SettleWeightGradient, "launch_redo", 1, {"promised"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_a_kernel_of_todays_models_is_found(
    faults, op, method, output, fusions, monkeypatch
):
    def spoil(*outputs):
        y = outputs[output]
        y.mul_(1.03) if y.is_floating_point() else y[:1].zero_()

    plant(monkeypatch, op, method, spoil)
    assert faults(torch.bfloat16, only=fusions) == fusions


def test_the_check_leaves_the_models_sums_alone():
    x, weight = torch.randn(3, 12, 16), torch.randn(40, 16, requires_grad=True)
    sums = {"main_grad": torch.zeros(40, 16), "broken_promises": torch.tensor(0)}
    with mk.use_backend(BACKEND):
        for weights in (None, torch.ones(3, 12)):
            terms = mk.linear_cross_entropy, x, weight, torch.ones(3, 12, dtype=torch.int64)
            Session(Options()).check("", *terms, token_weights=weights, **sums)
    assert not any(total.any() for total in sums.values())


def test_another_routing_is_not_checked_again(monkeypatch):
    """A check waits for the device."""
    session, samples, sample = Session(Options()), [], calls._sample
    monkeypatch.setattr(calls, "_sample", lambda *args: samples.append(0) or sample(*args))
    with mk.use_backend(BACKEND):
        for tokens in (0, 1, 5, 9):
            x, marks = torch.ones(tokens, 16), torch.ones(tokens, 2, dtype=torch.bool)
            rows, probs, places = session.run("", mk.permute_tokens, x, marks, 2 * tokens, x[:, :2])
            rows = session.run("", mk.weighted_gated_activation, rows, probs)
            session.run("", mk.unpermute_tokens, rows, places, None)
    assert len(samples) == 3
