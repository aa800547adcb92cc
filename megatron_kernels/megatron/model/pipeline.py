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

from megatron_kernels.megatron import forks, patching, plain
from megatron_kernels.megatron.model import head
from megatron_kernels.megatron.model.head import GPT, HALF, LINEAR, Logits
from megatron_kernels.megatron.patching import Edit, Patch, originals

_CAST = "megatron.model.module", "float16_to_fp32"
_TIED_HEAD = "GPTModelPipe.__init__._logits_helper"


def _engine_forward(theirs: Callable[..., Any], engine: Any, *inputs: Any, **kwargs: Any) -> Any:
    state = engine.__dict__
    only_for_loss = state.get("_compute_loss") and not state.get("eval_return_logits")
    if only_for_loss and engine.is_last_stage() and _ends_in_our_loss(engine.module):
        kwargs["for_loss"] = True
    return theirs(engine, *inputs, **kwargs)


def _stage_forward(
    theirs: Callable[..., Any], stage: Any, forward_input: Any, for_loss: bool = False
) -> Any:
    if not for_loss:
        return theirs(stage, forward_input)
    steps = list(stage.forward_funcs)
    if originals.is_original(steps[-1], *_CAST):
        steps.pop()
    weight = _output_weight(steps[-1]) if steps and head.may_skip_product() else None
    body = patching.variant(stage, forward_funcs=steps if weight is None else steps[:-1])
    x = theirs(body, forward_input)
    stage.micro_offset = body.micro_offset
    if not isinstance(x, Tensor):  # a step of the user's has made it something else
        for step in stage.forward_funcs[len(body.forward_funcs) :]:
            x = step(x)
        return x
    # DeepSpeed prepares its optimizer, and may scale, in a hook on each output that is no leaf.
    return Logits(x, None if weight is None else weight.view_as(weight))


def _deepspeedai_loss(theirs: Callable[..., Tensor], output: Any, labels: Any) -> Tensor:
    if not isinstance(output, Logits):
        return theirs(output, labels)
    losses, counted = head.token_losses(output, labels[0].T.contiguous()).T, labels[1].view(-1)
    return (losses.flatten() * counted).sum() / counted.sum()


def _bigscience_loss(
    theirs: Callable[..., Tensor], is_prefix: bool, output: Any, labels: Any
) -> Tensor:
    if not isinstance(output, Logits):
        return theirs(output, labels)
    losses, counted = head.token_losses(output, labels[0]), labels[1]
    total, args = (losses.view(-1) * counted.view(-1)).sum(), sys.modules[GPT].get_args()
    if not is_prefix:
        return total / counted.sum()
    # A prefix model divides by the number of tokens that a random prefix leaves on average.
    sequences, length = counted.shape
    if args.loss_on_targets_only:
        reweighs = args.reweight_loss_based_on_position_frequency
        length = (length + 2) / 3 if reweighs else (length + 1) / 2
    return total / (sequences * length)


def _ends_in_our_loss(stage: Any) -> bool:
    if GPT not in sys.modules or not head.has_our_loss():
        return False
    patch, function = LINEAR if plain.holds(LINEAR) else HALF, stage.loss_fn
    if not plain.is_plain(stage, patch, "GPTModelPipe"):
        return False
    if getattr(function, "__func__", 0) is originals.attribute(type(stage), "loss_func"):
        function = sys.modules[GPT].CrossEntropy  # which that method calls
    is_ours = getattr(function, "func", None) is _bigscience_loss
    is_ours = is_ours or originals.is_original(function, GPT, "CrossEntropy")
    return is_ours or plain.leave(stage, patch, "its loss function is not the fork's")


def _output_weight(step: Any) -> Tensor | None:
    """Returns the weight of the stage's last step, if that is the fork's plain output layer."""
    if isinstance(step, partial) and originals.is_inner(step.func, sys.modules[GPT], _TIED_HEAD):
        return step.args[0].word_embeddings_weight
    if not plain.is_plain(step, LINEAR, "LMHeadPipe"):
        return None
    layer = step.lm_head
    if not plain.is_plain(layer, LINEAR, "ColumnParallelLinear"):
        return None
    return layer.weight if layer.bias is None and not layer.gather_output else None


def _get_loss(theirs: Callable[[bool], Any], is_prefix: bool) -> Any:
    return partial(_bigscience_loss, theirs(is_prefix), is_prefix)


def _plan(gpt: ModuleType) -> list[Edit]:
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.pipe.engine import PipelineEngine

    patching.expect(PipelineEngine._exec_forward_pass, "self.module.loss_fn(outputs, labels)")
    patching.expect_known(_CAST[0], _CAST[1], "conversion_helper")
    patching.expect_known(gpt, _TIED_HEAD)
    if hasattr(gpt.GPTModelPipe, "loss_func"):
        patching.expect_known(gpt, "GPTModelPipe.loss_func")
    if "forward" in vars(gpt.GPTModelPipe) and not hasattr(gpt.GPTModelPipe.forward, "wrapper"):
        raise patching.Mismatch("GPTModelPipe has been given a forward of its own")
    name = "get_cross_entropy" if forks.is_bigscience() else "CrossEntropy"
    patching.expect_known(gpt, name)
    plain.vouch_for(gpt.GPTModelPipe)  # its forward is DeepSpeed's, which we do call
    return [
        patching.wrap(DeepSpeedEngine, "forward", _engine_forward),
        patching.wrap(gpt.GPTModelPipe, "forward", _stage_forward),
        patching.wrap(gpt, name, _get_loss if forks.is_bigscience() else _deepspeedai_loss),
    ]


PATCHES = (Patch(HALF, GPT, _plan), Patch(LINEAR, GPT, _plan))
