"""The head of GPTModelPipe, whose last stage gives its logits to DeepSpeed, for the loss function.

When DeepSpeed will do nothing else with them, it passes `for_loss=True`. The stage then stops
before its last steps and returns a `Logits`, from which our loss function goes on. Every other
caller of the stage gets the fork's fp32 logits.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.legacy import head
from megatron_kernels.megatron.legacy.head import GPT, HALF, LINEAR, Logits
from megatron_kernels.megatron.patching import Function, Plan, Session, originals, plain

_CAST = "megatron.model.module", "float16_to_fp32"
_TIED_HEAD = "GPTModelPipe.__init__._logits_helper"


def engine_forward(
    package: str,
    takes_logits: Callable[[Session, Any], bool],
    session: Session,
    theirs: Function,
    engine: Any,
    *inputs: Any,
    **kwargs: Any,
) -> Any:
    """Replaces DeepSpeedEngine.forward. The first two arguments are the family's.

    `package` has the fork's cross entropy. `takes_logits` says whether a stage's loss is ours.
    """
    state = engine.__dict__
    only_for_loss = state.get("_compute_loss") and not state.get("eval_return_logits")
    if only_for_loss and engine.is_last_stage() and GPT in sys.modules:
        stage, patch = engine.module, HALF if session.holds(HALF) else LINEAR
        is_forks = plain.is_plain(session, stage, patch, "GPTModelPipe")
        if is_forks and head.has_our_loss(session, package):
            if takes_logits(session, stage):
                kwargs["for_loss"] = True
            else:
                session.decline(patch, "its loss function is not the fork's", stage)
    return theirs(engine, *inputs, **kwargs)


def _stage_forward(
    session: Session,
    theirs: Function,
    stage: Any,
    forward_input: Any,
    for_loss: bool = False,
) -> Any:
    if not for_loss:
        return theirs(stage, forward_input)
    steps = list(stage.forward_funcs)
    if session.originals.has(steps[-1], *_CAST):
        steps.pop()
    skips_product = steps and head.may_skip_product(session)
    weight = _output_weight(session, steps[-1]) if skips_product else None
    body = patching.variant(stage, forward_funcs=steps if weight is None else steps[:-1])
    x = theirs(body, forward_input)
    stage.micro_offset = body.micro_offset
    if not isinstance(x, Tensor):  # a step of the user's has made it something else
        for step in stage.forward_funcs[len(body.forward_funcs) :]:
            x = step(x)
        return x
    # DeepSpeed prepares its optimizer, and may scale the gradient, in a hook on each output that
    # is not a leaf. The weight needs that hook too, so it is returned as a view.
    return Logits(x, None if weight is None else weight.view_as(weight))


def _output_weight(session: Session, step: Any) -> Tensor | None:
    """Returns the weight of the stage's last step, if that is the fork's plain output layer."""
    if isinstance(step, partial) and originals.is_inner(step.func, sys.modules[GPT], _TIED_HEAD):
        return step.args[0].word_embeddings_weight
    if not plain.is_plain(session, step, LINEAR, "LMHeadPipe"):
        return None
    layer = step.lm_head
    if not plain.is_plain(session, layer, LINEAR, "ColumnParallelLinear"):
        return None
    return layer.weight if layer.bias is None and not layer.gather_output else None


def plan_head(plan: Plan, gpt: ModuleType, forward: Function) -> None:
    """Patches the stage and the engine. `forward` is `engine_forward` for the family."""
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.pipe.engine import PipelineEngine

    patching.expect(PipelineEngine._exec_forward_pass, "self.module.loss_fn(outputs, labels)")
    plan.expect_known(*_CAST, "conversion_helper")
    plan.expect_known(gpt, _TIED_HEAD)
    if "forward" in vars(gpt.GPTModelPipe) and not hasattr(gpt.GPTModelPipe.forward, "forwards"):
        raise patching.Mismatch("GPTModelPipe has been given a forward of its own")
    plan.session.originals.vouch_for(gpt.GPTModelPipe)  # its forward, DeepSpeed's, still runs
    plan.forward(DeepSpeedEngine, "forward", forward)
    plan.forward(gpt.GPTModelPipe, "forward", _stage_forward)
