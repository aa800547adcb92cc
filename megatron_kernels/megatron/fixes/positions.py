"""`fp32-positions`, and the warnings about positions that the forks get wrong.

In 16 bits the forks round positions: bf16 cannot tell 2044 from 2047. Mending that changes what a
checkpoint computes, so it is opt-in.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.fixes import rope
from megatron_kernels.megatron.fusions import alibi, masks
from megatron_kernels.megatron.fusions.fusion import Run
from megatron_kernels.megatron.patching import Edit, Patch, record

NAME = "fp32-positions"
_ROTARY_MODULES = ("megatron.model.positional_embeddings", "megatron.model.rotary_pos_embedding")


class _ExactAlibi:
    """Takes the place of the bias that BigScience's attention slices, and then gives to baddbmm."""

    def __init__(self, slopes: alibi.Slopes, mask: Tensor | None) -> None:
        self._slopes, self._mask = slopes, mask

    def __getitem__(self, _: object) -> "_ExactAlibi":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not torch.baddbmm:
            return NotImplemented
        self, q, k = args
        return self._scores(q.transpose(0, 1), k.permute(2, 0, 1), kwargs["alpha"])

    def _scores(self, q: Tensor, k: Tensor, alpha: float) -> Tensor:
        """From [s, batch * heads, d] each."""
        slopes, queries, keys = self._slopes, len(q), len(k)
        if self._mask is None:
            extras = alibi.causal_features(slopes, queries, keys, q.dtype, q.device)
        else:
            hidden = self._mask[:, 0, keys - queries : keys, :keys]
            last_visible = keys - 1 - hidden.flip(-1).to(torch.uint8).argmin(-1)
            extras = alibi.features(slopes, last_visible.T, keys, q.dtype)
        q, k = (
            alibi.append(x.unflatten(1, (-1, len(slopes))), extra).flatten(1, 2)
            for x, extra in zip((q, k), extras, strict=False)
        )
        unread = q.new_empty(())
        return torch.baddbmm(unread, q.transpose(0, 1), k.permute(1, 2, 0), beta=0, alpha=alpha)


def _forward_with_alibi(
    original: Callable[..., Any], self: Any, x: Tensor, mask: Tensor | None, **kwargs: Any
) -> Any:
    if kwargs.get("alibi") is not None and x.dtype != torch.float32:
        if slopes := alibi.slopes_of(self, kwargs["alibi"]):
            causal = masks.is_causal(self.attn_mask_type)
            kwargs["alibi"] = _ExactAlibi(slopes, None if causal else mask)
        else:
            patching.warn(f"{NAME} is not applied: the layers' bias is not plain ALiBi")
    return original(self, x, mask, **kwargs)


def _plan_alibi(transformer: ModuleType) -> list[Edit]:
    layer = transformer.ParallelTransformerLayer
    if not hasattr(layer, "_build_alibi_tensor"):
        return []
    patching.expect_known(transformer, "ParallelAttention.forward")
    return [
        patching.after_init(layer, alibi.note_slopes),
        patching.wrap(transformer.ParallelAttention, "forward", _forward_with_alibi),
    ]


def _keep_frequencies(embedding: Any) -> None:
    embedding.exact_inv_freq = embedding.inv_freq.clone()  # no buffer, so never cast or loaded


def _exact_tables(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    exact = self.exact_inv_freq = self.exact_inv_freq.to(self.inv_freq.device)
    with patching.swapped(self._buffers, inv_freq=exact):
        tables = original(self, *args, **kwargs)
    if precision := vars(self).get("precision"):  # BigScience's rounds its tables only for bf16
        return tuple(table.to(precision) for table in tables)
    return tables


def _casts_with_the_model(module: ModuleType | None) -> bool:
    return module is not None and patching.contains(module.RotaryEmbedding, "register_buffer(")


def _plan_rotary(module: ModuleType) -> list[Edit]:
    if not _casts_with_the_model(module):
        return []
    embedding = module.RotaryEmbedding
    patching.expect_known(module, "RotaryEmbedding.forward")
    return [
        patching.after_init(embedding, _keep_frequencies),
        patching.wrap(embedding, "forward", _exact_tables),
    ]


def _rounds_frequencies(run: Run) -> bool:
    # deepspeedai's pipeline model computes its angles once, outside the model.
    outside = hasattr(run.args, "use_rotary_position_embeddings") and run.is_pipeline_model
    # DeepSpeed cast a model's buffers with its parameters, until it got this setting.
    keeps_buffers = hasattr(sys.modules.get("deepspeed.runtime.constants"), "BUFFER_DTYPE")
    if outside or (run.option("deepspeed") and keeps_buffers):
        return False
    return any(_casts_with_the_model(sys.modules.get(name)) for name in _ROTARY_MODULES)


def _rounded_positions(args: Namespace) -> str | None:
    run = Run(args)
    if run.dtype == torch.float32 or (NAME in record.applied and NAME not in record.refused):
        return None
    if run.positions == "alibi" or (run.positions == "rotary" and _rounds_frequencies(run)):
        what = "ALiBi bias" if run.positions == "alibi" else "rotary positions"
        exact = round(2 / torch.finfo(run.dtype).eps)
        return (
            f"this fork rounds its {what} to 16 bits, and so cannot tell neighbours apart past "
            f"position {exact} or so. It is left so that checkpoints keep their meaning; for a "
            f"new model add `--enable {NAME}`"
        )
    return None


def _wrong_angles(args: Namespace) -> str | None:
    run = Run(args)
    if run.positions != "rotary":
        return None
    if not rope.confuses_tables_with_angles():
        if run.option("ds_sequence_parallel_size", 1) > 1:
            return (
                "under --ds-sequence-parallel-size, this fork starts the rotary positions from 0 "
                "on every rank, and so trains another model than it does without that option"
            )
    elif not run.is_pipeline_model and not run.ulysses and "rope-angles" not in record.applied:
        return (
            "outside the pipeline model, this fork's rotary embedding takes cosines for angles. It "
            "is left so that checkpoints keep their meaning; for a new model add "
            "`--enable rope-angles`"
        )
    return None


HAZARDS = (_wrong_angles, _rounded_positions)
PATCHES = (
    Patch(NAME, "megatron.model.transformer", _plan_alibi),
    *(Patch(NAME, module, _plan_rotary) for module in _ROTARY_MODULES),
)
