"""The calls of our ops that a job will make, on a few rows, to compile and to check them.

Only a tensor's width and dtype choose its kernel. Anything else compiles on first use.
"""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import megatron_kernels as mk
from megatron_kernels import backends, ops
from megatron_kernels.megatron import choices
from megatron_kernels.megatron.job import Job
from megatron_kernels.megatron.model import mlp
from megatron_kernels.megatron.stand_ins import extensions

Calls = Iterator[partial[Any]]
_ROWS = 8


@dataclasses.dataclass
class Phase:
    """The training or the evaluation of a job. It makes the tensors for the calls."""

    job: Job
    training: bool
    other_lengths: Sequence[int] = ()  # of sequences, beside those in the arguments

    def __post_init__(self) -> None:
        self._generator = torch.Generator(self.job.device).manual_seed(0)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.job.device)

    def tensor(self, *shape: int, dtype: torch.dtype | None = None, spread: float = 1) -> Tensor:
        """Returns values around one, which suit a norm's weight too."""
        values = 1 + spread * (self.uniform(*shape) - 0.5)
        return values.to(dtype or self.job.dtype).requires_grad_()

    def rows(self, *widths: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.tensor(_ROWS, 2, *widths, dtype=dtype, spread=8)

    def words(self, count: int) -> Tensor:
        return (self.uniform(_ROWS, 2) * count).long().clamp(max=count - 1)

    def bias(self, width: int) -> Tensor | None:
        return self.tensor(width) if self.job.option("add_bias_linear", True) else None

    def share(self, width: int) -> int:
        """Returns one tensor-parallel rank's part of a width."""
        return width // self.job.args.tensor_model_parallel_size

    @property
    def residual_dtype(self) -> torch.dtype:
        return torch.float32 if self.job.args.fp32_residual_connection else self.job.dtype


def _softmax(job: Job, phase: Phase) -> Calls:
    rate = job.args.attention_dropout * choices.uses(job, "attention-dropout")
    maskings = [(False, True)] * ("causal" in job.model.masks)  # whether masked, whether causal
    maskings += [(True, True)] * (job.has_documents or len(job.model.masks) > 1 or job.ahead)
    maskings += [(True, False)] * (not job.is_causal or job.ahead)
    lengths = {job.option(f"{part}seq_length", None) for part in ("", "encoder_", "decoder_")}
    for keys in filter(None, {*lengths, *phase.other_lengths}):
        for masked, causal in maskings:
            mask = phase.uniform(2, 1, _ROWS, keys) < 0.25 if masked else None
            call = partial(
                mk.scaled_masked_softmax, phase.tensor(2, 2, _ROWS, keys, spread=8), mask
            )
            yield partial(call, scale=0.5, causal=causal, dropout_p=rate)


def _ways_to_save(job: Job, asked: bool) -> set[bool]:
    """Returns the values of `memory_efficient` that the job's LayerNorm may be called with.

    Only deepspeedai's class for CUDA and ROCm can keep its output in place of its input.
    """
    if job.ahead:
        return {asked, False}
    return {asked and "megatron.model.fused_layer_norm" in sys.modules}


def _norm(job: Job, phase: Phase) -> Calls:
    hidden, saves = job.args.hidden_size, _ways_to_save(job, job.option("mem_efficient_ln"))
    is_rms, other_model = job.option("normalization") == "rmsnorm", not job.model.is_gpt
    if "mem_efficient_ln" in job.args and (job.model.is_pipeline or other_model or job.ahead):
        saves |= _ways_to_save(job, True)  # their last norm has the class's default
    # The norms of an embedding or of BERT's head are outside the residual stream.
    outside = job.option("embed_layernorm") or other_model or job.ahead
    for dtype in {phase.residual_dtype, job.dtype if outside else phase.residual_dtype}:
        terms = phase.rows(hidden, dtype=dtype), hidden, phase.tensor(hidden)
        if is_rms:
            yield partial(mk.rms_norm, *terms, out_dtype=job.dtype)
        if not is_rms or other_model or job.ahead:
            call = partial(mk.layer_norm, *terms, phase.tensor(hidden), out_dtype=job.dtype)
            yield from (partial(call, memory_efficient=each) for each in saves)


def _gelu(job: Job, phase: Phase) -> Calls:
    width = phase.share(job.args.ffn_hidden_size)
    yield partial(mk.bias_gelu, phase.rows(width), phase.bias(width))


def _glu(job: Job, phase: Phase) -> Calls:
    width, activation = 2 * phase.share(job.args.ffn_hidden_size), mlp.GATES[job.glu or ""][1]
    gate = "first" if job.option("swiglu") else "second"
    yield partial(
        mk.gated_activation, phase.rows(width), phase.bias(width), activation=activation, gate=gate
    )


def _sum_terms(job: Job, phase: Phase) -> tuple[Any, ...]:
    hidden = job.args.hidden_size
    residual = phase.rows(hidden, dtype=phase.residual_dtype)
    return phase.rows(hidden), phase.bias(hidden), residual, job.args.hidden_dropout, phase.training


def _dropout_add(job: Job, phase: Phase) -> Calls:
    yield partial(mk.bias_dropout_add, *_sum_terms(job, phase))


def _dropout_add_norm(job: Job, phase: Phase) -> Calls:
    terms, hidden = _sum_terms(job, phase), job.args.hidden_size
    options: dict[str, Any] = {"weight": phase.tensor(hidden), "out_dtype": job.dtype}
    if job.option("normalization") == "rmsnorm":
        yield partial(mk.bias_dropout_add_rms_norm, *terms, **options)
        return
    options["norm_bias"] = phase.tensor(hidden)
    for saves in _ways_to_save(job, job.option("mem_efficient_ln")):
        yield partial(mk.bias_dropout_add_layer_norm, *terms, **options, memory_efficient=saves)


def _loss(job: Job, phase: Phase) -> Calls:
    half = choices.uses(job, "half-logits") or job.option("fp16_lm_cross_entropy")
    dtypes = {job.dtype if half else torch.float32}
    if job.ahead:
        dtypes = {job.dtype, torch.float32}
    elif choices.uses(job, "linear-cross-entropy"):
        return
    words = phase.share(job.args.padded_vocab_size)
    for dtype in dtypes:
        logits = phase.rows(words, dtype=dtype)
        yield partial(mk.vocab_parallel_cross_entropy, logits, phase.words(words))


def _linear_loss(job: Job, phase: Phase) -> Calls:
    words = phase.share(job.args.padded_vocab_size)
    weight = (phase.uniform(words, 8) - 0.5).to(job.dtype).requires_grad_()
    yield partial(mk.linear_cross_entropy, phase.rows(8), weight, phase.words(words))


def _rotary(job: Job, phase: Phase) -> Calls:
    features = job.args.kv_channels
    rotated = int(features * job.option("rotary_percent", 1))
    from_tables = "use_rotary_position_embeddings" not in job.args
    together = from_tables or choices.uses(job, "qkv")
    # BigScience's fp16 tables have the dtype that DeepSpeed leaves their frequencies in.
    wide = from_tables and job.dtype == torch.float16
    # In the model, too, Q and K are views of one projection.
    q, k, _ = (x.detach().requires_grad_() for x in phase.rows(2, 3, features).unbind(3))
    for dtype in {job.dtype, torch.float32 if wide else job.dtype}:
        tables = [
            phase.tensor(_ROWS, 1, 1, rotated + rotated % 2, dtype=dtype).detach() for _ in "cs"
        ]
        if together:
            yield partial(mk.rotary_embedding_qk, q, k, *tables)
        if not together or job.ahead:
            yield partial(mk.rotary_embedding, q, *tables)


CALLS: dict[str, Callable[[Job, Phase], Calls]] = {
    "softmax": _softmax,
    "norm": _norm,
    "bias-gelu": _gelu,
    "swiglu": _glu,
    "glu": _glu,
    "dropout-add": _dropout_add,
    "dropout-add-norm": _dropout_add_norm,
    "cross-entropy": _loss,
    "ulysses-loss": _loss,
    "linear-cross-entropy": _linear_loss,
    "rotary": _rotary,
}


def calls(phase: Phase) -> Iterator[tuple[str, partial[Any]]]:
    """Yields each call with the name of the fusion that makes it."""
    job = phase.job
    if not phase.training:  # torch may have fused attention without dropout, and none with it
        job = dataclasses.replace(job, args=Namespace(**vars(job.args) | {"attention_dropout": 0}))
    for name, make in (job.own_calls or CALLS).items():
        if choices.uses(job, name) or name in extensions.still_run():
            yield from ((name, call) for call in make(job, phase))


def warm_up(job: Job, other_lengths: Sequence[int] = ()) -> None:
    """Makes the calls of training, with their backward passes, and those of evaluation."""
    for training in (True, False):
        with torch.set_grad_enabled(training):
            for _, call in calls(Phase(job, training, other_lengths)):
                result = call()
                outputs = (result,) if isinstance(result, Tensor) else result
                if training:
                    torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


def build(job: Job) -> None:
    if backends.backend_for(job.device).compiled:
        with ops.prebuilding():
            warm_up(job)
