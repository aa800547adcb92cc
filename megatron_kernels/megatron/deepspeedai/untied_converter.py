"""Lets deepspeed_to_megatron.py convert a pipeline model with an output layer of its own.

The script takes the last layer that has weights for the final norm.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Patch, Plan

_OUTPUT = "lm_head.weight"


def _output_shards(checkpoint: Any) -> list[torch.Tensor]:
    """Returns each tensor-parallel rank's part of the output layer; none if that is tied."""
    names = {path: Path(path).name.partition("-")[0] for path in checkpoint.layer_files}
    last = max(names.values(), key=lambda name: int(name.rpartition("_")[2]), default=None)
    layers = [torch.load(path, map_location="cpu") for path in names if names[path] == last]
    return [layer[_OUTPUT] for layer in layers if _OUTPUT in layer]


def _layer_keys(theirs: Callable[[Any], list[str]], checkpoint: Any) -> list[str]:
    checkpoint.output_shards = _output_shards(checkpoint)
    return theirs(checkpoint)[:-1] if checkpoint.output_shards else theirs(checkpoint)


def _create(theirs: Callable[..., Any], checkpoint: Any, rank: int, stage: int, *args: Any) -> Any:
    state = theirs(checkpoint, rank, stage, *args)
    if checkpoint.output_shards and stage == checkpoint.pp_degree - 1:
        weight = torch.cat(checkpoint.output_shards).chunk(checkpoint.tp_degree)[rank].clone()
        state["model"]["language_model"]["output_layer"] = {"weight": weight}
        del state["model"]["word_embeddings_for_head"]
    return state


def _construct(theirs: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    patching.wrap(sys.modules["__main__"], "_create_rank_checkpoint", _create)
    theirs(checkpoint, *args, **kwargs)
    ranks = checkpoint.original_tp_degree
    if checkpoint.tp_degree != ranks and (weights := _interleaved(vars(checkpoint.get_args()))):
        raise MegatronKernelsError(
            f"this script would scramble {weights} in joining the tensor-parallel ranks; "
            f"give --target_tp {ranks}"
        )


def _interleaved(given: dict[str, Any]) -> str | None:
    """Names a weight of which each rank has several parts, so that joining them mixes those."""
    if given.get("swiglu") or given.get("glu_activation"):
        return "the gated MLP's weights"
    # The fork got that order with this option. A checkpoint itself does not say which it has.
    in_thirds = "ds_sequence_parallel_fpdt" in given
    if in_thirds and given["num_key_value_heads"] == given["num_attention_heads"]:
        return "Q, K and V"
    return None


def _plan(plan: Plan, module: ModuleType) -> None:
    if not patching.script_contains("def _create_rank_checkpoint") or patching.script_contains(
        "output_layer"
    ):
        return
    cls = module.DeepSpeedCheckpoint
    patching.expect(cls, "transformer_layers = self.layer_keys[1:-1]")
    plan.wrap(cls, "_get_layer_keys", _layer_keys)
    plan.wrap(cls, "__init__", _construct)


PATCHES = (Patch("untied-converter", "deepspeed_checkpoint", _plan),)
