"""The parts of ParallelTransformerLayer. Its first residual sum shares a kernel with a norm."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels.megatron.fused import elementwise, norms, softmax
from megatron_kernels.megatron.fused.elementwise import DROPOUT_ADD, INFERENCE, TRAINING
from megatron_kernels.megatron.patching import Function, Fusion, Job, Plan, Session, contains, plain

TRANSFORMER, NAME = "megatron.model.transformer", norms.AFTER_SUM
SOFTMAX, MASKS = "megatron.model.fused_softmax", "megatron.model.utils"
Branch = Callable[[Tensor], tuple[Tensor, Any]]  # gives an output, and a bias still to be added


def current_job() -> Job:
    return Job(sys.modules["megatron.global_vars"].get_args())


def slices_in_thirds(transformer: ModuleType) -> bool:
    """Says whether the fork's projection gives all of Q, then K, then V, and not head by head."""
    return contains(transformer.ParallelAttention, "mixed_x_layer.shape[-1] // 3")


def block(session: Session, layer: Any, x: Tensor, attend: Branch, mlp: Branch) -> Tensor:
    """Computes attention and then the MLP, each after a norm and added to the residual stream."""
    rate, add = layer.hidden_dropout, partial(elementwise.dropout_add, layer.training, session)
    adds_to_normed = layer.apply_residual_connection_post_layernorm

    normed = layer.input_layernorm(x)
    terms = *elementwise.with_row_bias(*attend(normed)), normed if adds_to_normed else x, rate
    norm = layer.post_attention_layernorm
    if norms.is_fused(session, norm) and plain.is_plain(session, norm, NAME, *norms.CLASSES):
        normed, x = norms.of_sum(session, norm, *terms, layer.training)
    else:
        x = add(*terms)
        normed = norm(x)
    return add(*mlp(normed), normed if adds_to_normed else x, rate)


def is_fused(session: Session, layer: Any) -> bool:
    if not (layer.bias_dropout_fusion and session.holds(NAME) and session.holds(DROPOUT_ADD)):
        return False
    return layer.layer_type.name == "encoder" or session.decline(NAME, "it has cross attention")


def plan_forward(forward: Function, plan: Plan, transformer: ModuleType) -> None:
    if DROPOUT_ADD in plan.session.applied:
        plan.expect_known(transformer, "ParallelTransformerLayer.forward")
        plan.watch(TRANSFORMER, TRAINING, INFERENCE)
        plan.forward(transformer.ParallelTransformerLayer, "forward", forward)


def _plan_dropout_add(plan: Plan, transformer: ModuleType) -> None:
    plan.expect_known(transformer, "bias_dropout_add", TRAINING, INFERENCE)
    for name in (TRAINING, INFERENCE):
        plan.substitute(transformer, name, partial(elementwise.dropout_add, name == TRAINING))


def _other_gelu(job: Job) -> str | None:
    if job.given("swiglu", "glu_activation"):
        return None
    no_bias = None if job.option("add_bias_linear", True) else "--disable-bias-linear"
    others = job.given("openai_gelu", "onnx_safe", "squared_relu")
    return others or no_bias or job.switched_off("bias_gelu_fusion")


PATCHES = (
    *softmax.fusions(SOFTMAX, MASKS),
    Fusion("sdpa", SOFTMAX, partial(softmax.expect_known_formula, MASKS), is_vendors=True),
    Fusion("bias-gelu", "megatron.model.fused_bias_gelu", elementwise.plan_bias_gelu, _other_gelu),
    Fusion(DROPOUT_ADD, TRANSFORMER, _plan_dropout_add, elementwise.dropout_add_is_off),
    Fusion(DROPOUT_ADD, "megatron.initialize", elementwise.plan_forks_warm_up),
)
