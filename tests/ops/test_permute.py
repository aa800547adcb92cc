import math

import pytest
import torch
from op_checks import BF16, FP32, assert_rounds_to, one_kernel_backend

import megatron_kernels as mk
from megatron_kernels.runtime import kernel

ROUTINGS = {
    "uneven": lambda: torch.rand(13, 21) < torch.rand(13, 1),
    "all to one expert": lambda: (torch.arange(3) == 1).expand(13, 3),
    "all to all": lambda: torch.ones(5, 11, dtype=torch.bool),
    "one mark": lambda: (torch.arange(24) == 17).view(6, 4),
    "no mark": lambda: torch.zeros(6, 4, dtype=torch.bool),
    "no token": lambda: torch.zeros(0, 4, dtype=torch.bool),
}


def round_trip(device, routing_map, rows, weighted=True, dtype=BF16, cols=64):
    """Holds each result and gradient to a selection matrix in fp64."""
    experts, tokens = (marks[:rows] for marks in routing_map.T.nonzero(as_tuple=True))
    select = torch.zeros(rows, len(routing_map), dtype=torch.float64)
    select[torch.arange(len(tokens)), tokens] = 1
    x, dy = torch.randn(2, len(routing_map), cols).to(dtype)
    made, dpermuted = torch.randn(2, rows, cols).to(dtype)
    probs, scales = torch.rand(routing_map.shape), torch.rand(rows)
    exact_probs = torch.zeros(rows).index_put((torch.arange(len(tokens)),), probs[tokens, experts])

    inputs = [t.to(device, copy=True).requires_grad_() for t in (x, probs, made, scales)]
    permuted, permuted_probs, places = mk.permute_tokens(
        inputs[0], routing_map.to(device), rows, inputs[1]
    )
    inputs[2].detach()[len(tokens) :] = math.nan  # an expert may leave anything in an unfilled row
    y = mk.unpermute_tokens(inputs[2], places, inputs[3] if weighted else None)
    grads = [t.to(device) for t in (dpermuted, scales, dy)]
    torch.autograd.backward([permuted, permuted_probs, y], grads)

    weights = scales.double()[:, None] if weighted else 1
    assert torch.equal(permuted.cpu().double(), select @ x.double())
    assert torch.equal(permuted_probs.cpu(), exact_probs)
    assert_rounds_to(y, select.T @ (made.double() * weights))
    assert_rounds_to(inputs[0].grad, select.T @ dpermuted.double())
    dprobs = torch.zeros_like(probs).index_put((tokens, experts), scales[: len(tokens)])
    assert torch.equal(inputs[1].grad.cpu(), dprobs)
    assert_rounds_to(inputs[2].grad, select @ dy.double() * weights)
    if weighted and rows:
        assert_rounds_to(inputs[3].grad, (select @ dy.double() * made.double()).sum(-1))


@pytest.mark.parametrize("name", ROUTINGS)
def test_any_routing_and_any_count_of_rows(device, name):
    round_trip(device, ROUTINGS["uneven"](), 9, dtype=FP32, cols=37)
    routing_map = ROUTINGS[name]()
    marks = int(routing_map.sum())
    for rows in (marks, marks + 30, marks // 2):
        for weighted in (True, False):
            round_trip(device, routing_map, rows, weighted)


@one_kernel_backend
def test_new_counts_need_no_new_kernel(device, fresh_instances):
    for tokens, experts in ((4, 8), (1, 3), (37, 130), (200, 2)):
        routing_map = torch.rand(tokens, experts) < 0.6
        round_trip(device, routing_map, int(routing_map.sum()) + 1)
    assert len(kernel.instances) == 4


@one_kernel_backend
def test_made_up_places_stay_inside_the_tensors(device):
    places = torch.tensor([[2**31 - 1, -5, 2**31 - 1, -7, 1]], dtype=torch.int32, device=device)
    rows = torch.ones(2, 64, dtype=BF16, device=device, requires_grad=True)
    for probs in (None, torch.ones(2, device=device)):
        y = mk.unpermute_tokens(rows, places, probs)
        y.sum().backward()
        assert_rounds_to(y, 1)


def test_bad_arguments():
    x, routing_map = torch.zeros(3, 8), torch.ones(3, 2, dtype=torch.bool)
    with pytest.raises(ValueError, match="routing_map has shape"):
        mk.permute_tokens(x, routing_map[:2], 4)
    with pytest.raises(TypeError, match=r"routing_map is torch\.float32"):
        mk.permute_tokens(x, routing_map.float(), 6)
    with pytest.raises(ValueError, match="last result of permute_tokens"):
        mk.unpermute_tokens(x, torch.arange(3))
