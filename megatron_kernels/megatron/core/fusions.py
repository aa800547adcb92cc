"""The functions that megatron-core calls by name, whatever the spec, on our kernels."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

import megatron_kernels as mk
from megatron_kernels.megatron import patching, plain
from megatron_kernels.megatron.model import dropout_add, loss, mlp
from megatron_kernels.megatron.patching import Edit, Patch


def _plan_swiglu(module: ModuleType) -> list[Edit]:
    functions = ("BiasSwiGLUFunction.forward", "SwiGLUFunction.forward")
    patching.expect_known(module, "bias_swiglu_impl", "swiglu", "bias_swiglu", *functions)

    def swiglu(
        theirs: Callable[..., Tensor], input: Tensor, bias: Any, *options: Any, **named: Any
    ) -> Tensor:
        if any(options) or any(named.values()):
            patching.warn(
                "swiglu is not fused where its input is clamped, or stored in fp8 or on the CPU"
            )
        elif plain.holds("swiglu"):
            return mk.swiglu(input, bias)
        return theirs(input, bias, *options, **named)

    return [patching.wrap(module, "bias_swiglu_impl", swiglu)]


def _plan_geglu(module: ModuleType) -> list[Edit]:
    functions = ("BiasGeGLUFunction.forward", "GeGLUFunction.forward")
    patching.expect_known(module, "bias_geglu_impl", "geglu", "bias_geglu", *functions)
    geglu = partial(mk.gated_activation, activation="gelu_tanh")
    return [plain.substitute("glu", module, "bias_geglu_impl", geglu)]


def _plan_dropout_add(module: ModuleType) -> list[Edit]:
    names = dropout_add.TRAINING, dropout_add.INFERENCE
    patching.expect_known(module, "_bias_dropout_add_func", *names)

    def fused(
        training: bool,
        theirs: Callable[..., Tensor],
        x_with_bias: tuple[Tensor, Tensor | None],
        residual: Tensor,
        prob: float,
    ) -> Tensor:
        if x_with_bias[0].dtype != residual.dtype:
            # Which of the two the sum has depends on the version.
            patching.warn("dropout-add is not fused where the residual has another dtype")
        elif plain.holds("dropout-add"):
            return dropout_add.dropout_add(training, *x_with_bias, residual, prob)
        return theirs(x_with_bias, residual, prob)

    return [patching.wrap(module, name, partial(fused, name == names[0])) for name in names]


def _plan_loss(module: ModuleType) -> list[Edit]:
    patching.expect_known(module, "VocabParallelCrossEntropy")
    patching.expect_known(module, loss.FUNCTION, "_VocabParallelCrossEntropy")
    if hasattr(module, "unfused_cross_entropy"):
        patching.expect_known(module, "unfused_cross_entropy")

    def vocab_parallel(
        theirs: Callable[..., Tensor],
        vocab_parallel_logits: Tensor,
        target: Tensor,
        label_smoothing: float = 0.0,
        tp_group: Any = None,
        batch_invariant_tp_shards: int | None = None,
    ) -> Tensor:
        terms = vocab_parallel_logits, target
        if batch_invariant_tp_shards:
            return theirs(*terms, label_smoothing, tp_group, batch_invariant_tp_shards)
        if not plain.holds("cross-entropy"):
            return theirs(*terms, label_smoothing, *([] if tp_group is None else [tp_group]))
        group = module.get_tensor_model_parallel_group() if tp_group is None else tp_group
        return loss.of_logits(*terms, group, label_smoothing)

    return [patching.wrap(module, loss.FUNCTION, vocab_parallel)]


def _plan_fused_loss(module: ModuleType) -> list[Edit]:
    name = "fused_vocab_parallel_cross_entropy"
    steps = ("logits_max", "predicted_logits", "cross_entropy_loss", "gradients")
    helpers = (f"calculate_{step}" for step in steps)
    patching.expect_known(module, name, "_VocabParallelCrossEntropy", *helpers)
    patching.expect_known(module.VocabParallelCrossEntropy.__module__, "VocabParallelCrossEntropy")

    def fused(
        theirs: Callable[..., Tensor],
        vocab_parallel_logits: Tensor,
        target: Tensor,
        tp_group: Any,
        batch_invariant_tp_shards: int | None = None,
    ) -> Tensor:
        terms = vocab_parallel_logits, target, tp_group
        if batch_invariant_tp_shards:
            return theirs(*terms, batch_invariant_tp_shards)
        return (loss.of_logits if plain.holds("cross-entropy") else theirs)(*terms)

    return [patching.wrap(module, name, fused)]


def _plan_rotary(module: ModuleType) -> list[Edit]:
    name = "_apply_rotary_pos_emb_bshd"
    patching.expect_known(module, name, "_rotate_half")

    def rotate(
        theirs: Callable[..., Tensor], t: Tensor, freqs: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        scale = options.get("mscale", 1.0)
        interleaves = any(value for option, value in options.items() if option != "mscale")
        if args or interleaves or freqs.requires_grad:
            patching.warn("rotary is not fused for interleaved features or learned angles")
        elif plain.holds("rotary") and freqs.dim() == t.dim():
            tables = freqs.cos(), freqs.sin()
            return mk.rotary_embedding(t, *(x if scale == 1 else x * scale for x in tables))
        return theirs(t, freqs, *args, **options)

    return [patching.wrap(module, name, rotate)]


PATCHES = tuple(
    Patch(name, f"megatron.core.{module}", plan, where="core")
    for name, module, plan in (
        ("bias-gelu", "fusions.fused_bias_gelu", mlp.plan_bias_gelu),
        ("swiglu", "fusions.fused_bias_swiglu", _plan_swiglu),
        ("glu", "fusions.fused_bias_geglu", _plan_geglu),
        ("dropout-add", "fusions.fused_bias_dropout", _plan_dropout_add),
        ("cross-entropy", "tensor_parallel.cross_entropy", _plan_loss),
        ("cross-entropy", "fusions.fused_cross_entropy", _plan_fused_loss),
        ("cross-entropy", "ops.loss.cross_entropy", _plan_loss),  # from core 0.21 on
        ("cross-entropy", "ops.loss.fused_cross_entropy", _plan_fused_loss),
        ("rotary", "models.common.embeddings.rope_utils", _plan_rotary),
    )
)
