"""Repairs of what stops these forks on a current stack, or what they get wrong."""

import math
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from megatron_kernels.megatron.legacy.head import GPT
from megatron_kernels.megatron.legacy.layer import current_job
from megatron_kernels.megatron.patching import Function, Patch, Plan, StandIn, contains, variant


def _plan_numpy_float(plan: Plan, _: ModuleType) -> None:
    import numpy

    path = Path(sys.modules["megatron"].__path__[0], "data", "indexed_dataset.py")
    used = path.is_file() and any(f"np.float{end}" in path.read_text("utf-8") for end in ",:)")
    if used and "float" not in vars(numpy):
        plan.set(numpy, "float", float)


def _plan_single_config(plan: Plan, training: ModuleType) -> None:
    """The fork passes its config both directly and in `args`, which DeepSpeed now refuses."""
    if not contains(training, "config=config", "args=args"):
        return

    def initialize(theirs: Function, *positional: Any, **keywords: Any) -> Any:
        args = keywords.get("args")
        if getattr(args, "deepspeed_config", None) is None or keywords.get("config") is None:
            return theirs(*positional, **keywords)
        with mock.patch.object(args, "deepspeed_config", None):
            return theirs(*positional, **keywords)

    plan.wrap(training.deepspeed, "initialize", initialize)


def _plan_given_mask(plan: Plan, fused_softmax: ModuleType) -> None:
    """Lets the unfused softmax take the causal mask that the model passes without DeepSpeed."""
    softmax = fused_softmax.FusedScaleMaskSoftmax
    unfused = getattr(softmax, "forward_torch_softmax", None)
    if not unfused or not contains(unfused, "AttnMaskType.causal: assert mask is None"):
        return

    def forward(theirs: Function, self: Any, input: Any, mask: Any) -> Any:
        kind = self.attn_mask_type if mask is None else fused_softmax.AttnMaskType.padding
        return theirs(variant(self, attn_mask_type=kind), input, mask)

    plan.wrap(softmax, "forward_torch_softmax", forward)


def _pass_masks_on(theirs: Function, *args: Any, **kwargs: Any) -> None:
    """Has the pipeline model hand a batch's mask from layer to layer, as in a prefix LM."""
    if (job := current_job()).args.reset_attention_mask:
        job.args.pretrain_causal_attention = False
    theirs(*args, **kwargs)


PATCHES = (
    Patch.wrapping("document-masks", GPT, "GPTModelPipe.__init__", _pass_masks_on),
    StandIn(
        "torch-six",
        "torch._six",
        lambda _: {"inf": math.inf},
        lambda: "megatron.mpu" in sys.modules,
    ),
    Patch("numpy-float", "megatron.global_vars", _plan_numpy_float),
    Patch("given-mask", "megatron.model.fused_softmax", _plan_given_mask),
    Patch("single-config", "megatron.training", _plan_single_config),
)
