"""The real megatron-core package without Megatron-LM: its oldest supported release, and newest."""

import importlib.metadata

import pytest
import toolchains
import torch
from forks.megatron_lm import run_script

from megatron_kernels.megatron.core import optimizer
from megatron_kernels.megatron.environment import apex
from megatron_kernels.megatron.patching import Options, Session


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
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn(5, 3)
            adam.step()
        states.append((weights, adam.state_dict()))
    assert fused == [True] * 3
    assert states[0][1].pop("param_groups") == states[1][1].pop("param_groups")
    torch.testing.assert_close(*states)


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
