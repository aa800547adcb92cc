"""megatron-core's ops as peers; peers.py has the rules."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from megatron_kernels.checks.cases import Case
from megatron_kernels.checks.workloads import Inputs
from megatron_kernels.checks.workloads.experts import EXPERTS_A_TOKEN, owners_of
from megatron_kernels.checks.workloads.layers import EPS
from megatron_kernels.checks.workloads.rotary import QUERIES_PER_GROUP

Forward = Callable[[], Any]


def call(case: Case, inputs: Inputs) -> Forward | None:
    if case.workload.name not in CALLS:
        return None
    module, make = CALLS[case.workload.name]
    return make(importlib.import_module(f"megatron.core.{module}"), inputs)


def _weighted_swiglu(core: Any, inputs: Inputs) -> Forward:
    x, probs = inputs["x"], inputs["probs"]
    return lambda: core.weighted_bias_swiglu_impl(x.flatten(0, -2), None, probs.view(-1, 1))


def _permute(core: Any, inputs: Inputs) -> Forward:
    x, routing_map, probs = inputs["x"], inputs["routing_map"].flatten(0, -2), inputs["probs"]
    rows = len(routing_map) * EXPERTS_A_TOKEN
    return lambda: core.permute(x.flatten(0, -2), routing_map, probs.flatten(0, -2), rows)[:2]


def _unpermute(core: Any, inputs: Inputs) -> Forward:
    """Returns core's sum with no probabilities, which its dispatchers apply in the experts."""
    inputs["probs"] = torch.ones_like(inputs["probs"])
    x, owners = inputs["x"], owners_of(inputs["places"])
    return lambda: core.unpermute(x, owners, (len(x) // EXPERTS_A_TOKEN, x.shape[1]))


def _split_qkv(core: Any, inputs: Inputs) -> Forward:
    """Returns the Triton kernel of 0.21, which turns a head's two halves by the same angles."""
    angles = torch.atan2(inputs["sin"], inputs["cos"]).chunk(2, -1)[0].repeat(1, 1, 1, 2)
    inputs["cos"], inputs["sin"] = angles.cos(), angles.sin()
    x, weights = inputs["x"], (inputs["q_weight"], inputs["k_weight"])
    return lambda: core.fused_qkv_qknorm_rope(x, angles, None, *weights, QUERIES_PER_GROUP, EPS)


CALLS: dict[str, tuple[str, Callable[[Any, Inputs], Forward]]] = {
    "weighted_swiglu": ("fusions.fused_bias_swiglu", _weighted_swiglu),
    "permute": ("transformer.moe.moe_utils", _permute),
    "unpermute": ("transformer.moe.moe_utils", _unpermute),
    "split_qkv": ("fusions.fused_qkv_qknorm_rope", _split_qkv),
}
