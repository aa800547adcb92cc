"""The real megatron-core package without Megatron-LM: its oldest supported release, and newest."""

import importlib.metadata
import sys
import types
from unittest import mock

import pytest
import toolchains
import torch
from forks.megatron_lm import run_script

from megatron_kernels.megatron.core import head, loss, optimizer, rotary
from megatron_kernels.megatron.environment import apex
from megatron_kernels.megatron.patching import Options, Session, guards


@pytest.fixture(params=["installed", pytest.param("newest", marks=pytest.mark.toolchain)])
def core(request):
    if request.param == "newest":
        return toolchains.require("core")
    try:
        importlib.metadata.version("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs megatron-core")


@pytest.mark.parametrize("mode", ["spec", "install"])
def test_a_gpt_model_computes_what_the_local_spec_does(core, mode):
    done = run_script("with_core_model.py", core, mode)
    assert "is not applied" not in done.stderr


def test_qk_norm_experts_and_three_products_compute_what_core_does(core):
    assert "is not applied" not in run_script("with_core_qwen.py", core).stderr


def test_rotary_tables_are_kept_only_while_their_angles_stay():
    angles = torch.randn(5, 1, 1, 8)
    with torch.inference_mode():
        rotary.tables(angles, 1)
    cos, _ = rotary.tables(angles, 1)
    assert rotary.tables(angles, 1)[0] is cos and not cos.is_inference()
    angles.mul_(2)
    for scale in (1, 3):
        expected = angles.cos() * scale, angles.sin() * scale
        torch.testing.assert_close(rotary.tables(angles, scale), expected)


@pytest.mark.toolchain
def test_the_losses_move_the_bytes_that_the_manual_says():
    done = run_script("count_core_loss.py", toolchains.require("core"))
    assert done.stdout.split()[-2:] == ["26", "3"]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_steps_leave_the_state_of_torchs_adam_as_it_would_be(kind):
    states, fused = [], []
    for ours in (True, False):
        torch.manual_seed(0)
        weights = [torch.randn(5, 3, requires_grad=True) for _ in range(3)]
        adam = kind([{"params": weights[:2]}, {"params": weights[2:]}, {"params": []}], 0.1)
        if ours:
            optimizer.FusedSteps(Session(Options()), adam)
            adam.register_step_pre_hook(lambda it, *_: fused.append(it.param_groups[0]["fused"]))
        for step in range(3):
            for weight in weights:
                weight.grad = torch.randn(5, 3)
            weights[step].grad = None  # so that their counts differ
            adam.step()
        states.append((weights, adam.state_dict()))
    assert fused == [True] * 3
    assert states[0][1].pop("param_groups") == states[1][1].pop("param_groups")
    torch.testing.assert_close(*states)


def test_a_fused_step_reads_nothing_back_from_the_device():
    weight = torch.zeros(3, device="meta", requires_grad=True)  # reading which would raise
    weight.grad, adam = torch.zeros_like(weight), torch.optim.AdamW([weight])
    moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    adam.state[weight] = {"step": torch.tensor(4.0), **moments}
    optimizer.FusedSteps(session := Session(Options()), adam)
    adam.step()
    assert (adam.state[weight]["step"], session.fused) == (5, {"optimizer"})


def adds_a_z_loss(self, labels, logits):
    loss, logsumexp = self.vocab_parallel_cross_entropy(logits, labels, return_logsumexp=True)
    return loss + logsumexp**2


def scales_the_logits(self, labels, logits):
    return self.vocab_parallel_cross_entropy(logits / 2, labels)


def logs_the_logits(self, labels, logits):
    print(logits)
    return self.vocab_parallel_cross_entropy(logits, labels)


def test_the_linear_loss_allows_a_model_any_code_that_does_not_read_the_logits():
    head._expect_logits_only_in_losses(adds_a_z_loss)
    for method in (scales_the_logits, logs_the_logits):
        with pytest.raises(guards.Mismatch, match="does more with the logits"):
            head._expect_logits_only_in_losses(method)


def test_a_loss_that_returns_its_logsumexp_matches_fp64():
    def theirs(vocab_parallel_logits, target, tp_group, return_logsumexp=False):
        pytest.fail("the fork's own loss ran")

    session = Session(Options())
    session.applied.add("cross-entropy")
    logits, target = torch.randn(4, 2, 50, requires_grad=True), torch.randint(50, (4, 2))
    state = types.SimpleNamespace(get_tensor_model_parallel_group=lambda: None)
    with mock.patch.dict(sys.modules, {"megatron.core.parallel_state": state}):
        ours = loss._loss(session, theirs, logits, target, None, True)
    logsumexp = logits.double().logsumexp(-1)
    exact = logsumexp - logits.double().gather(-1, target[..., None])[..., 0], logsumexp
    results = [
        (*pair, *torch.autograd.grad((pair[0] + pair[1] ** 2).sum(), logits))
        for pair in (ours, exact)
    ]
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("transposed", ["weight", "gradient", "moment"])
def test_adam_is_not_fused_over_tensors_whose_layouts_differ(transposed):
    def draw(name):
        return torch.rand(3, 5).t() if name == transposed else torch.rand(5, 3)

    weights = []
    for ours in (True, False):
        torch.manual_seed(0)
        weight = draw("weight").requires_grad_()
        weight.grad, adam = draw("gradient"), torch.optim.AdamW([weight], 0.1)
        moments = {name: draw("moment") for name in ("exp_avg", "exp_avg_sq")}
        adam.state[weight] = {"step": torch.tensor(1.0), **moments}
        if ours:
            optimizer.FusedSteps(Session(Options()), adam)
        adam.step()
        weights.append(weight)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("total", [torch.float32, torch.bfloat16])
def test_a_weights_gradient_is_added_to_its_sum(total):
    x, dy = torch.randint(4, (2, 6, 2, 3)).bfloat16()  # whose products are exact
    main_grad = torch.ones(3, 3, dtype=total)
    apex.accumulate_weight_gradient(x.requires_grad_(), dy, main_grad)
    assert not main_grad.requires_grad
    expected = 1 + dy.flatten(0, 1).float().T @ x.flatten(0, 1).float()
    assert torch.equal(main_grad.float(), expected)
