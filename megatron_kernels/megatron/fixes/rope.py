"""Repairs of the forks' rotary embedding.

In deepspeedai's, RotaryEmbedding returns [cos, sin] while the code that applies it expects angles.
The pipeline model crashes on that. The other model takes the cosines for angles and trains on.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Edit, Patch

_TRANSFORMER = "megatron.model.transformer"
_FROM_ANGLES = "megatron.model.rotary_pos_embedding"


def confuses_tables_with_angles() -> bool:
    module = sys.modules.get(_FROM_ANGLES)
    return module is not None and _is_confused(module)


@functools.cache
def _is_confused(module: ModuleType) -> bool:
    return patching.contains(module, "[base.cos(), base.sin()]", "freqs_.cos()")


def _angles(tables: Any) -> Tensor:
    cos, sin = tables
    return torch.atan2(sin.float(), cos.float())


def _plan_pipeline(utils: ModuleType) -> list[Edit]:
    if not hasattr(utils, "update_rotary_pos_emb") or not confuses_tables_with_angles():
        return []
    patching.expect(utils.update_rotary_pos_emb, "(seq_length).to(")
    embedding = utils.RotaryEmbedding

    def create(*args: Any, **kwargs: Any) -> Callable[[int], Tensor]:
        return lambda length: _angles(embedding(*args, **kwargs)(length))

    return [Edit(utils, "RotaryEmbedding", create)]


def _plan_angles(transformer: ModuleType) -> list[Edit]:
    if not confuses_tables_with_angles():
        return []
    # Tables that an edit has scaled would lose their scale.
    patching.expect_known(_FROM_ANGLES, "RotaryEmbedding.forward")
    get_args = transformer.get_args

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = get_args()
        # DeepSpeed's sequence-parallel attention takes the tables, and uses them rightly.
        takes_tables = options.ds_sequence_parallel_size > 1 or options.force_ds_sequence_parallel
        if isinstance(kwargs.get("rotary_pos_emb"), tuple | list) and not takes_tables:
            kwargs["rotary_pos_emb"] = _angles(kwargs["rotary_pos_emb"])
        return original(*args, **kwargs)

    return [patching.wrap(transformer.ParallelTransformer, "forward", forward)]


class _Past(tuple[Tensor, ...]):
    """Cached keys and values, which give BigScience's rotary embedding no offset.

    The cache holds keys from before their rotation, so all of them are rotated from position 0.
    """

    def numel(self) -> int:
        return 0


def _rotate_with_cache(
    original: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: int = 0
) -> Any:
    if len(q) == len(k):
        return original(q, k, cos, sin, offset)
    return original(q, q, cos, sin, len(k) - len(q))[0], original(k, k, cos, sin, 0)[0]


def _forward_with_cache(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("layer_past") is not None:
        kwargs["layer_past"] = _Past(kwargs["layer_past"])
    return original(*args, **kwargs)


def _plan_cache(transformer: ModuleType) -> list[Edit]:
    names = ("apply_rotary_pos_emb", "apply_rotary_pos_emb_torch")
    # An edited attention may have mended this in its own way.
    if not hasattr(transformer, names[1]) or not patching.is_known(
        transformer, "ParallelAttention.forward"
    ):
        return []
    return [
        patching.wrap(transformer.ParallelAttention, "forward", _forward_with_cache),
        *(patching.wrap(transformer, name, _rotate_with_cache) for name in names),
    ]


PATCHES = (
    Patch("rope-pipeline", "megatron.utils", _plan_pipeline),
    Patch("rope-angles", _TRANSFORMER, _plan_angles),
    Patch("rope-cache", _TRANSFORMER, _plan_cache),
)
