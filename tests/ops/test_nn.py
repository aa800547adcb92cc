import copy
import pickle

import pytest
import torch
from op_checks import BF16, assert_rounds_to

import megatron_kernels as mk

both_norms = pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])


@both_norms
@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False}, {"eps": 0.1}], ids=str)
def test_norms_load_and_follow_those_of_torch(device, kind, options):
    theirs = getattr(torch.nn, kind)((4, 16), **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(mk.nn, kind)((4, 16), device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 4, 16)
    assert isinstance(ours, type(theirs))
    assert_rounds_to(ours(x.to(device)), theirs.double()(x.double()).detach())


@both_norms
def test_the_extra_options(kind):
    plain = getattr(mk.nn, kind)(8, out_dtype=BF16)
    centred = getattr(mk.nn, kind)(8, zero_centered=True, out_dtype=BF16, sequence_parallel=True)
    x = torch.randn(3, 8)
    assert not centred.weight.any()
    assert torch.equal(centred(x), plain(x))
    assert centred(x).dtype == BF16
    assert all(parameter.sequence_parallel for parameter in centred.parameters())
    assert "zero_centered=True" in repr(centred)


def test_softmax_drops_only_in_training(device):
    module = mk.nn.FusedScaleMaskSoftmax(0.5, causal=True, dropout_p=0.5)
    x = torch.randn(2, 32, 32, device=device)
    plain = mk.scaled_masked_softmax(x, None, 0.5, causal=True)
    assert (module(x) == 0).sum() > (plain == 0).sum()
    assert torch.equal(module.eval()(x), plain)
    assert not module.state_dict()


def assigned(norm):
    norm.load_state_dict({name: t.clone() for name, t in norm.state_dict().items()}, assign=True)
    return norm


@both_norms
@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda norm: pickle.loads(pickle.dumps(norm)),
        lambda norm: torch.nn.Sequential(norm).to("meta").to_empty(device="cpu")[0],
        lambda norm: norm.bfloat16(),
        assigned,
    ],
    ids=["deepcopy", "pickle", "to_empty", "to", "assign"],
)
def test_new_parameters_keep_the_sequence_parallel_mark(kind, marked, remake):
    norm = remake(getattr(mk.nn, kind)(8, sequence_parallel=marked))
    assert {parameter.sequence_parallel for parameter in norm.parameters()} == {marked}


def test_a_mark_set_by_hand_is_left_alone():
    norm = mk.nn.LayerNorm(8)
    norm.weight.sequence_parallel = True
    assert norm.half().weight.sequence_parallel
