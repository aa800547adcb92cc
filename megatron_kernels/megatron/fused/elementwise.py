"""The two elementwise fusions of every Megatron: bias and GELU; bias, dropout and residual."""

from types import ModuleType

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron.patching import Job, Plan, Session

DROPOUT_ADD = "dropout-add"
TRAINING, INFERENCE = "bias_dropout_add_fused_train", "bias_dropout_add_fused_inference"


def with_row_bias(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Rewrites `x + bias` so that the bias is a single row, as the kernels need, or else None."""
    if bias is None or bias.shape == x.shape[-1:]:
        return x, bias
    row = bias._base
    if row is not None and row.shape == x.shape[-1:] and row.requires_grad == bias.requires_grad:
        leading = zip(bias.shape[:-1], bias.stride()[:-1], strict=True)
        repeats = all(size == 1 or stride == 0 for size, stride in leading)
        if repeats and bias.shape[-1:] == row.shape and bias.stride(-1) == row.stride(0):
            return x, row  # the layer had expanded this row
    return x + bias, None  # a mixture of experts has a different bias for each token


def dropout_add(
    training: bool, session: Session, x: Tensor, bias: Tensor | None, residual: Tensor, prob: float
) -> Tensor:
    terms = *with_row_bias(x, bias), residual, prob, training
    return session.run(DROPOUT_ADD, mk.bias_dropout_add, *terms)


def dropout_add_is_off(job: Job) -> str | None:
    return job.switched_off("bias_dropout_fusion")


def plan_forks_warm_up(plan: Plan, initialize: ModuleType) -> None:
    """Gives the fork's warm-up its own dropout back.

    The warm-up draws random numbers before the weights are drawn, and a seed must give the same
    weights with and without our kernels.
    """
    original = getattr(vars(initialize).get(TRAINING), "__wrapped__", None)
    if original and DROPOUT_ADD in plan.session.applied:
        plan.set(initialize, TRAINING, original)


def _bias_gelu(session: Session, x: Tensor, bias: Tensor | None) -> Tensor:
    return session.run("bias-gelu", mk.bias_gelu, *with_row_bias(x, bias))


def plan_bias_gelu(plan: Plan, module: ModuleType) -> None:
    plan.expect_known(module, "bias_gelu", "bias_gelu_back", "GeLUFunction", "bias_gelu_impl")
    plan.substitute(module, "bias_gelu_impl", _bias_gelu)
