"""The tokens' way to core's experts and back, and the experts' SwiGLU, on our kernels.

Only the dispatchers get our permutation. To them its index is opaque, as Transformer Engine's is.
"""

import inspect
import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.patching import Fusion, Job, Plan, Session, plain

SWIGLU, PERMUTE = "expert-swiglu", "permute"
_DISPATCHERS = "megatron.core.transformer.moe.token_dispatcher"
_UTILITIES = "megatron.core.transformer.moe.moe_utils"
_PAIR, _SORT = ("permute", "unpermute"), "sort_chunks_by_idxs"
_OBSTACLES = {
    "fused": "--moe-permute-fusion gives it to Transformer Engine",
    "drop_and_pad": "--moe-pad-expert-input-to-capacity",
    "return_batch_invariant_inverse_map": "--batch-invariant-mode",
}


def _swiglu(
    session: Session, theirs: Any, input: Tensor, bias: Any, weights: Tensor, *args: Any, **how: Any
) -> Tensor:
    if any(args) or any(how.values()):
        session.decline(SWIGLU, "its input is clamped, or stored in fp8")
    elif bias is not None or weights.shape != (*input.shape[:-1], 1):
        session.decline(SWIGLU, "it has a bias, or not one weight for each token")
    elif session.holds(SWIGLU):
        return session.run(SWIGLU, mk.weighted_gated_activation, input, weights.squeeze(-1))
    return theirs(input, bias, weights, *args, **how)


def _plan_swiglu(plan: Plan, module: ModuleType) -> None:
    if hasattr(module, name := "weighted_bias_swiglu_impl"):
        formulas = ("swiglu", "swiglu_back", "weighted_swiglu", "weighted_swiglu_back")
        plan.expect_known_if_called(module, name, "WeightedSwiGLUFunction", *formulas)
        plan.forward(module, name, _swiglu)


def _unfused_swiglu(job: Job) -> str | None:
    if not (job.option("num_experts") and job.option("swiglu")):
        return None
    others = job.given("use_te_activation_func", "moe_use_legacy_grouped_gemm")
    return others or job.switched_off("bias_swiglu_fusion")


def _permute(
    returns_padding: bool,
    session: Session,
    theirs: Any,
    tokens: Tensor,
    routing_map: Tensor,
    probs: Tensor | None = None,
    num_out_tokens: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    if not _may_permute(session, num_out_tokens, options):
        return theirs(tokens, routing_map, probs, num_out_tokens, **options)
    rows = int(num_out_tokens)  # of a tensor only where core's own code would read it too
    permuted = session.run(PERMUTE, mk.permute_tokens, tokens, routing_map.bool(), rows, probs)
    return (*permuted, None, options.get("tokens_per_expert")) if returns_padding else permuted


def _may_permute(session: Session, rows: Any, options: dict[str, Any]) -> bool:
    for option, why in _OBSTACLES.items():
        if options.get(option):
            return session.decline(PERMUTE, why)
    if rows is None:
        return session.decline(PERMUTE, "the dispatcher does not say how many rows it expects")
    names = vars(sys.modules[_DISPATCHERS])  # a script's function would be shown our index
    return session.holds(PERMUTE) and all(
        plain.is_forks(session, names[name], PERMUTE, _DISPATCHERS, name) for name in _PAIR
    )


def _unpermute(
    session: Session,
    theirs: Any,
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    restore_shape: Any,
    probs: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if options.get("fused") or sorted_indices.dim() == 1:  # the index is not ours
        return theirs(permuted_tokens, sorted_indices, restore_shape, probs, **options)
    if probs is not None:
        probs = probs.T.masked_select(options["routing_map"].T)
    return session.run(PERMUTE, mk.unpermute_tokens, permuted_tokens, sorted_indices, probs)


def _sort_chunks(session: Session, theirs: Any, *args: Any, **options: Any) -> Any:
    """Skips the copy that groups rows by expert. With unsharded experts, it changes no order."""
    if len(args) == 3 and not options.get("fused") and session.holds(PERMUTE):
        rows, sizes, order = args
        if order.tolist() == list(range(len(sizes))):  # unless fused, it is on the CPU
            return rows, options.get("probs")
    return theirs(*args, **options)


def _plan_permute(plan: Plan, dispatchers: ModuleType) -> None:
    if hasattr(dispatchers, "permute"):
        plan.expect_known_if_called(_UTILITIES, *_PAIR, _SORT)
        plan.expect_known_if_called(dispatchers, *_PAIR, _SORT)
        returns_padding = "align_size" in inspect.signature(dispatchers.permute).parameters
        plan.forward(dispatchers, "permute", partial(_permute, returns_padding))
        plan.forward(dispatchers, "unpermute", _unpermute)
        plan.forward(dispatchers, _SORT, _sort_chunks)


PATCHES = (
    Fusion(SWIGLU, "megatron.core.fusions.fused_bias_swiglu", _plan_swiglu, _unfused_swiglu),
    Fusion(PERMUTE, _DISPATCHERS, _plan_permute),
)
