"""The elementwise functions that megatron-core calls by name, whatever the spec, on our kernels."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.fused import elementwise
from megatron_kernels.megatron.fused.elementwise import DROPOUT_ADD, INFERENCE, TRAINING
from megatron_kernels.megatron.patching import Function, Fusion, Job, Plan, Session

_ENGINES_ACTIVATIONS = ("use_te_activation_func", "use_transformer_engine_op_fuser")


def _swiglu(
    session: Session, theirs: Any, input: Tensor, bias: Any, *options: Any, **named: Any
) -> Tensor:
    if any(options) or any(named.values()):
        session.decline("swiglu", "its input is clamped, or stored in fp8 or on the CPU")
    elif bias is None and getattr(sys.modules[theirs.__module__], "_use_te_swiglu", False):
        session.decline("swiglu", "USE_TE_SWIGLU=1 gives it to Transformer Engine")  # in ROCm's
    elif session.holds("swiglu"):
        return session.run("swiglu", mk.swiglu, input, bias)
    return theirs(input, bias, *options, **named)


def _plan_swiglu(plan: Plan, module: ModuleType) -> None:
    functions = ("BiasSwiGLUFunction.forward", "SwiGLUFunction.forward")
    plan.expect_known(module, "bias_swiglu_impl", "swiglu", "bias_swiglu", *functions)
    plan.forward(module, "bias_swiglu_impl", _swiglu)


def _geglu(session: Session, input: Tensor, bias: Tensor | None) -> Tensor:
    return session.run("glu", mk.gated_activation, input, bias, activation="gelu_tanh")


def _plan_geglu(plan: Plan, module: ModuleType) -> None:
    functions = ("BiasGeGLUFunction.forward", "GeGLUFunction.forward")
    plan.expect_known(module, "bias_geglu_impl", "geglu", "bias_geglu", *functions)
    plan.substitute(module, "bias_geglu_impl", _geglu)


def _unfused(gated: bool, job: Job) -> str | None:
    if job.option("swiglu") != gated:
        return None
    no_bias = None if gated or job.option("add_bias_linear") else "--disable-bias-linear"
    others = job.given(*_ENGINES_ACTIVATIONS, "squared_relu", "quick_geglu")
    switch = "bias_swiglu_fusion" if gated else "bias_gelu_fusion"
    return others or no_bias or job.switched_off(switch)


def dropout_add(
    training: bool,
    session: Session,
    theirs: Function,
    x_with_bias: tuple[Tensor, Tensor | None],
    residual: Tensor,
    prob: float,
) -> Tensor:
    if x_with_bias[0].dtype != residual.dtype:  # the sum's dtype then depends on core's version
        session.decline(DROPOUT_ADD, "the residual has another dtype")
    elif session.holds(DROPOUT_ADD):
        return elementwise.dropout_add(training, session, *x_with_bias, residual, prob)
    return theirs(x_with_bias, residual, prob)


def plan_dropout_add(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, "_bias_dropout_add_func", TRAINING, INFERENCE)
    for name in (TRAINING, INFERENCE):
        plan.forward(module, name, partial(dropout_add, name == TRAINING))


_IN = "megatron.core.fusions.fused_bias_"
PATCHES = (
    Fusion("bias-gelu", f"{_IN}gelu", elementwise.plan_bias_gelu, partial(_unfused, False)),
    Fusion("swiglu", f"{_IN}swiglu", _plan_swiglu, partial(_unfused, True)),
    Fusion("glu", f"{_IN}geglu", _plan_geglu),
    Fusion(DROPOUT_ADD, f"{_IN}dropout", plan_dropout_add, elementwise.dropout_add_is_off),
    Fusion(DROPOUT_ADD, "megatron.training.initialize", elementwise.plan_forks_warm_up),
)
