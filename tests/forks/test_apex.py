"""The stand-ins for apex's optimizers and multi-tensor ops."""

import copy
import importlib

import pytest
import torch

from megatron_kernels.megatron.environment import apex, optimizers
from megatron_kernels.megatron.environment.optimizers import FusedAdam, FusedSGD
from megatron_kernels.megatron.patching import importing

OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}


def parameters(dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in ((5, 3), (7,))]


def take_steps(optimizer, steps):
    tensors = [p for group in optimizer.param_groups for p in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for p in tensors:
            p.grad = torch.randn(p.shape[::-1]).t().to(p.dtype)  # not laid out like p
        optimizer.step()
    return tensors


@pytest.mark.parametrize(
    ("decoupled", "kind"), [(True, torch.optim.AdamW), (False, torch.optim.Adam)]
)
def test_adam_steps_as_torchs(decoupled, kind):
    ours = take_steps(FusedAdam(parameters(), adam_w_mode=decoupled, **OPTIONS), range(5))
    torch.testing.assert_close(ours, take_steps(kind(parameters(), **OPTIONS), range(5)))


def test_adam_state_has_apexs_layout_and_resumes_from_it():
    reference = torch.optim.AdamW(parameters(), **OPTIONS)
    tensors = take_steps(reference, range(3))
    as_torch_saves = copy.deepcopy(reference.state_dict())
    as_apex_saves = {
        "state": {
            key: {name: state[name].clone() for name in ("exp_avg", "exp_avg_sq")}
            for key, state in as_torch_saves["state"].items()
        },
        "param_groups": [{**OPTIONS, "bias_correction": True, "step": 3, "params": [0, 1]}],
    }
    fresh = FusedAdam(parameters(), **OPTIONS)
    take_steps(fresh, range(3))
    assert fresh.state_dict()["param_groups"] == as_apex_saves["param_groups"]
    torch.testing.assert_close(fresh.state_dict()["state"], as_apex_saves["state"])

    resumed = [FusedAdam(copy.deepcopy(tensors)) for _ in range(2)]
    take_steps(reference, range(3, 6))
    for optimizer, saved in zip(resumed, (as_apex_saves, as_torch_saves), strict=True):
        optimizer.load_state_dict(saved)
        torch.testing.assert_close(take_steps(optimizer, range(3, 6)), tensors)


def test_adam_keeps_fp32_moments_for_16_bit_parameters():
    first = FusedAdam(parameters(torch.bfloat16), **OPTIONS)
    tensors = take_steps(first, range(2))
    assert not torch.equal(tensors[0], parameters(torch.bfloat16)[0])
    second = FusedAdam(copy.deepcopy(tensors))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert second.state_dict()["state"][0]["exp_avg"].dtype == torch.float32
    assert torch.equal(take_steps(second, [2])[0], take_steps(first, [2])[0])


def test_adam_counts_one_step_for_all_of_zero3s_slices():
    def train(optimizer, slices, steps):
        for _ in range(steps):
            for each in slices:
                each.grad = torch.ones(3)
                optimizer.param_groups[0]["params"] = [each]
                optimizer.step()
        optimizer.param_groups[0]["params"] = slices
        return torch.cat(slices).tolist()

    slices = [torch.ones(3) for _ in range(4)]
    first, resumed = FusedAdam(slices, lr=0.1), FusedAdam(slices)
    assert train(first, slices, 1) == pytest.approx([0.9] * 12)
    assert train(first, slices, 1) == pytest.approx([0.8] * 12)
    resumed.load_state_dict(first.state_dict())
    assert train(resumed, slices, 1) == pytest.approx([0.7] * 12)
    assert resumed.state_dict()["param_groups"][0]["step"] == 3


def test_adam_resumes_from_torchs_state_of_a_transposed_weight():
    weight = torch.randn(3, 5).t().requires_grad_()
    theirs = torch.optim.AdamW([weight], **OPTIONS)
    take_steps(theirs, range(2))
    ours = FusedAdam([weight.detach().clone().requires_grad_()], **OPTIONS)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    torch.testing.assert_close(take_steps(ours, [2]), take_steps(theirs, [2]))


def test_adam_gives_torch_a_huge_tensor_in_pieces(monkeypatch):
    whole, sizes, adamw = take_steps(FusedAdam(parameters()), range(2)), set(), optimizers.adamw

    def recording(*lists, **options):
        sizes.update(tensor.numel() for tensors in lists for tensor in tensors)
        adamw(*lists, **options)

    monkeypatch.setattr(optimizers, "_PIECE", 8)
    monkeypatch.setattr(optimizers, "adamw", recording)
    torch.testing.assert_close(take_steps(FusedAdam(parameters()), range(2)), whole)
    assert max(sizes) == 8


@pytest.mark.parametrize("set_grad_none", [False, True])
def test_a_copy_of_adam_keeps_its_options(set_grad_none):
    first = FusedAdam(parameters(), adam_w_mode=False, set_grad_none=set_grad_none, **OPTIONS)
    second = copy.deepcopy(first)
    tensors = take_steps(second, range(2))
    torch.testing.assert_close(tensors, take_steps(first, range(2)))
    second.zero_grad()
    assert all(p.grad is None if set_grad_none else not p.grad.any() for p in tensors)


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(ValueError, match="amsgrad"):
        FusedAdam(parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="wd_after_momentum"):
        FusedSGD(parameters(), 0.1, wd_after_momentum=True)


@pytest.mark.parametrize("bad", [None, float("inf"), float("nan")])
def test_norm_and_scale_flag_values_that_are_not_finite(bad):
    tensors = [
        torch.full((4,), 300.0).half(),
        torch.empty(0).half(),
        torch.full((1,), 800.0).half(),
    ]
    if bad is not None:
        tensors[0][1] = bad
    flags = torch.zeros(2, 1, dtype=torch.int32)
    total, each = apex.multi_tensor_applier(apex.multi_tensor_l2norm, flags[0], [tensors], True)
    wide = [torch.empty(t.shape) for t in tensors]
    apex.multi_tensor_applier(apex.multi_tensor_scale, flags[1], [tensors, wide], 1000.0)
    assert flags.flatten().tolist() == [bad is not None] * 2
    if bad is None:
        assert (total.tolist(), each.tolist(), wide[2].item()) == ([1000], [600, 0, 800], 8e5)
        apex.multi_tensor_applier(apex.multi_tensor_scale, flags[1], [wide, tensors], 2**-10)
        assert tensors[2].item() == 781.0


UNBUILT_APEX = {
    "apex/__init__.py": "from . import optimizers, multi_tensor_apply\nmark = 'real'",
    "apex/optimizers.py": "FusedAdam = FusedLAMB = 'real'",
    "apex/multi_tensor_apply.py": "multi_tensor_applier = 'real'",
}
USES_APEX = """
    from apex.multi_tensor_apply import multi_tensor_applier
    import amp_C, apex
    try:
        from apex.optimizers import FusedAdam as Adam
    except ImportError:
        from torch.optim import Adam
"""


@pytest.mark.parametrize("files", [{}, {"apex/__init__.py": ""}, UNBUILT_APEX])
def test_what_apex_lacks_is_supplied(mock, files):
    mock.write(files)
    user = mock.load("apex", "megatron.optimizer.distrib_optimizer", USES_APEX)
    lists, flag = [[torch.tensor([3.0, 4.0])]], torch.zeros(1, dtype=torch.int32)
    assert user.multi_tensor_applier(user.amp_C.multi_tensor_l2norm, flag, lists, False)[0] == 5
    assert user.Adam == (FusedAdam, torch.optim.Adam)
    assert importing.is_supplied("apex") == (not files)
    assert importlib.import_module("apex.normalization").MixedFusedRMSNorm


@pytest.mark.parametrize("built", [False, True])
def test_rocms_apex_is_used_only_if_it_is_built(mock, built):
    listed = f"version='1.11.0'\ninstalled_ops={{'amp_C': {built}, 'syncbn': True}}\n"
    files = {"amp_C.py": "mark = 'real'", "apex/git_version_info_installed.py": listed}
    mock.write({**UNBUILT_APEX, **files})
    user = mock.load("apex", "megatron.user", USES_APEX)
    assert (user.Adam == "real", hasattr(user.amp_C, "mark")) == (built, built)


def test_a_whole_apex_is_left_alone(mock):
    mock.write({**UNBUILT_APEX, "amp_C.py": "mark = 'real'"})
    user = mock.load("apex", "megatron.optimizer.distrib_optimizer", USES_APEX)
    assert {user.Adam, user.multi_tensor_applier, user.amp_C.mark} == {"real"}


def test_a_copy_of_the_rms_norm_keeps_its_mark_for_sequence_parallelism():
    norm = copy.deepcopy(apex.MixedFusedRMSNorm(8, 1e-5, sequence_parallel=True))
    assert norm.weight.sequence_parallel


def test_the_rms_norm_answers_in_the_weights_dtype():
    norm, x = apex.MixedFusedRMSNorm(2, 3.5).half(), torch.tensor([3.0, 4.0])
    torch.nn.init.constant_(norm.weight, 2)
    torch.testing.assert_close(norm(x), torch.tensor([1.5, 2.0]).half())
