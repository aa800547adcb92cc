"""Megatron's FusedScaleMaskSoftmax at any shape, and attention dropout inside it."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch

import megatron_kernels as mk
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fusions import flash, masks, sdpa
from megatron_kernels.megatron.fusions.fusion import ROWS, Calls, Fusion, Run
from megatron_kernels.megatron.patching import Edit


class PendingSoftmax(NamedTuple):
    """A softmax left for the dropout that follows it, where the fork has chosen the generator."""

    scores: torch.Tensor
    mask: torch.Tensor | None
    scale: float
    causal: bool

    def run(self, dropout_p: float) -> torch.Tensor:
        return mk.scaled_masked_softmax(
            self.scores, self.mask, self.scale, causal=self.causal, dropout_p=dropout_p
        )


class SoftmaxDropout(torch.nn.Dropout):
    def forward(self, input: PendingSoftmax | torch.Tensor) -> torch.Tensor:
        if isinstance(input, PendingSoftmax):
            return input.run(self.p if self.training else 0.0)
        return super().forward(input)


def _is_kernel_available(self: Any, mask: torch.Tensor | None, *sizes: int) -> bool:
    if not self.scaled_masked_softmax_fusion:
        return False
    if vars(self).get("window_size") is not None:
        patching.warn("softmax is not fused in layers with a sliding window")
        return False
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        patching.warn(f"softmax is not fused for a {mask.dtype} mask; pass a bool one")
        return False
    return True


def _forward_fused(
    self: Any, input: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor | PendingSoftmax:
    mask, causal = masks.crop(mask, *input.shape[-2:]), False
    if masks.is_causal(self.attn_mask_type):
        mask, causal = masks.simplify(mask, *input.shape[-2:])
    pending = PendingSoftmax(input, mask, 1.0 if self.scale is None else self.scale, causal)
    return pending if vars(self).get("leaves_to_dropout") else pending.run(0.0)


def _plan_softmax(module: ModuleType) -> list[Edit]:
    softmax = module.FusedScaleMaskSoftmax
    patching.expect_parameters(softmax.is_kernel_available, "self, mask, b, np, sq, sk")
    patching.expect_parameters(softmax.forward_fused_softmax, "self, input, mask")
    masks.expect_known_softmax(module.__name__)
    return [
        Edit(softmax, "is_kernel_available", _is_kernel_available),
        Edit(softmax, "forward_fused_softmax", _forward_fused),
    ]


def _join_dropout(attention: Any) -> None:
    if type(attention.attention_dropout) is not torch.nn.Dropout:
        return patching.warn("attention-dropout is not fused: the dropout is not torch's")
    attention.attention_dropout = SoftmaxDropout(attention.attention_dropout.p)
    attention.scale_mask_softmax.leaves_to_dropout = True


def _plan_dropout(transformer: ModuleType) -> list[Edit]:
    if SOFTMAX.name not in patching.record.applied:
        return []
    attention = getattr(transformer, "CoreAttention", None) or transformer.ParallelAttention
    patching.expect_known(transformer, f"{attention.__name__}.forward")
    return [patching.after_init(attention, _join_dropout)]


def _obstacle(run: Run) -> str | None:
    if reason := run.fpdt or flash.forks_own(run):
        return reason
    if flash.FLASH_SDPA.wanted(run):
        return "flash-sdpa takes its place" if run.uses(flash.FLASH_SDPA) else None
    if run.uses(sdpa.SDPA):
        return "--attention sdpa"
    return run.switched_off("masked_softmax_fusion")


def _maskings(run: Run) -> Iterator[tuple[bool, bool]]:
    """Whether the calls have a mask, and whether they are causal."""
    if run.is_causal or run.script_is("t5") or run.ahead:
        yield False, True
    if masks.has_documents(run) or run.script_is("t5") or run.ahead:
        yield True, True
    if not run.is_causal or run.ahead:
        yield True, False


def _warm_up(run: Run) -> Calls:
    drops = run.training and run.uses(ATTENTION_DROPOUT)
    lengths = {run.option(f"{part}seq_length", None) for part in ("", "encoder_", "decoder_")}
    for keys in filter(None, {*lengths, *run.other_lengths}):
        for masked, causal in _maskings(run):
            mask = run.empty(1, 1, ROWS, keys, dtype=torch.bool) if masked else None
            scores = run.empty(1, 2, ROWS, keys)
            yield mk.scaled_masked_softmax(scores, mask, causal=causal, dropout_p=0.1 * drops)


def _sdpa_would_save(run: Run) -> str | None:
    if (
        not run.is_causal
        or sdpa.SDPA.name not in patching.record.off
        or flash.FLASH_SDPA.wanted(run)
    ):
        return None
    args = run.args
    stages = args.pipeline_model_parallel_size
    micro_batches = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
    layers = args.num_layers // stages * min(stages, micro_batches)  # that the first stage holds
    if run.recomputes_layers or run.option("recompute_granularity") == "selective":
        layers = 1
    scores = args.micro_batch_size * args.num_attention_heads // run.ranks * args.seq_length**2
    copies = 2 if args.attention_dropout else 1  # dropout keeps the input beside the output
    mib = layers * copies * scores * run.dtype.itemsize / 2**20
    size = f"{mib / 1024:.1f} GiB" if mib >= 1024 else f"{mib:.3g} MiB"
    exact = " --enable fp32-positions" * (run.positions == "alibi" and run.dtype != torch.float32)
    return f"`--attention sdpa{exact}` would save about {size} of stored scores on a device"


_CORE = "megatron.core.fusions.fused_softmax"
SOFTMAX = Fusion(
    "softmax",
    {"megatron.model.fused_softmax": _plan_softmax, _CORE: _plan_softmax},
    {_CORE: _plan_softmax},
    obstacle=_obstacle,
    warm_up=_warm_up,
    advice=_sdpa_would_save,
)
ATTENTION_DROPOUT = Fusion(
    "attention-dropout",
    {"megatron.model.transformer": _plan_dropout},
    wanted=lambda run: run.args.attention_dropout > 0 and not run.option("use_flash_attn_triton"),
    obstacle=lambda run: run.why_not(SOFTMAX),
)
