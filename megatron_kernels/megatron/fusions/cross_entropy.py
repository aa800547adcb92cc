"""The loss straight from 16-bit logits, without the fp32 copy that the forks make of them."""

import re
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Mismatch, Patch


class _Logits(Tensor):
    """Logits on their way to our loss, which reads them as fp32: `.float()` need not copy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def float(self) -> Tensor:
        return self


class _Head(threading.local):
    computes_loss = False


_head = _Head()


def _plan_loss(module: ModuleType) -> list[Edit]:
    patching.expect_parameters(
        module.vocab_parallel_cross_entropy,
        "vocab_parallel_logits, target, label_smoothing",
        "vocab_parallel_logits, target",
    )
    get_group = module.get_tensor_model_parallel_group

    def vocab_parallel_cross_entropy(
        vocab_parallel_logits: Tensor, target: Tensor, label_smoothing: float = 0.0
    ) -> Tensor:
        logits, group = vocab_parallel_logits, get_group()
        if isinstance(logits, _Logits):
            logits = logits.as_subclass(Tensor)
        ranks = dist.get_world_size(group)
        if label_smoothing:
            # Megatron spreads it over the wrong words only; torch's convention, ours, over all.
            vocabulary = logits.shape[-1] * ranks
            label_smoothing *= vocabulary / (vocabulary - 1)
        return mk.vocab_parallel_cross_entropy(
            logits, target, label_smoothing, group=group if ranks > 1 else None
        )

    return [Edit(module, "vocab_parallel_cross_entropy", vocab_parallel_cross_entropy)]


def _expect_logits_reach_only_the_loss(gpt: ModuleType) -> None:
    head = gpt.post_language_model_processing
    pipeline_loss = getattr(gpt, "CrossEntropy", None) or gpt.get_cross_entropy
    patching.expect(head, "(lm_output, labels,", "cross_entropy(output.float(), labels)")
    patching.expect(pipeline_loss, "vocab_parallel_cross_entropy(output.contiguous().float(),")
    patching.expect(gpt.GPTModelPipe, "self.specs.append(float16_to_fp32)")
    if (
        patching.source_of(head).count(".float()") != 1
        or len(re.findall(r"\boutput\b", patching.source_of(pipeline_loss))) != 2
        or patching.source_of(gpt).count("float16_to_fp32") != 2
    ):
        raise Mismatch("the fork uses the fp32 logits for more than the cross entropy")


def _plan_half_logits(gpt: ModuleType) -> list[Edit]:
    if "cross-entropy" not in patching.record.applied:
        return []
    _expect_logits_reach_only_the_loss(gpt)
    get_args = gpt.get_args

    def head(
        original: Callable[..., Any], lm_output: Any, labels: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # DeepSpeed's sequence parallelism has a loss of its own, which needs the copy.
        own_loss = getattr(get_args(), "ds_sequence_parallel_size", 1) > 1
        _head.computes_loss = labels is not None and not own_loss
        try:
            return original(lm_output, labels, *args, **kwargs)
        finally:
            _head.computes_loss = False

    def project(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        logits = original(*args, **kwargs)
        return logits.as_subclass(_Logits) if _head.computes_loss else logits

    def last_pipeline_layer(original: Callable[[Any], Any], logits: Any) -> Any:
        # Evaluation may hand the logits to the user, so only training does without the copy.
        if isinstance(logits, Tensor) and logits.requires_grad:
            return logits.as_subclass(_Logits)
        return original(logits)

    return [
        patching.wrap(gpt, "post_language_model_processing", head),
        patching.wrap(gpt, "parallel_lm_logits", project),
        patching.wrap(gpt, "float16_to_fp32", last_pipeline_layer),
    ]


PATCHES = (
    Patch("cross-entropy", "megatron.core.tensor_parallel.cross_entropy", _plan_loss),
    Patch("cross-entropy", "megatron.mpu.cross_entropy", _plan_loss),
    Patch("half-logits", "megatron.model.gpt_model", _plan_half_logits),
)
