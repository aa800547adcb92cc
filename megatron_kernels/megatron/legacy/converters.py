"""Repairs of the forks' converters.

Those in tools/convert_checkpoint/ all start from DeepSpeedCheckpoint. They copy the saved `args`,
and with them the record of the weights' function.
"""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from megatron_kernels.errors import MegatronKernelsError
from megatron_kernels.megatron import patching
from megatron_kernels.megatron.patching import Function, Patch, Plan, conventions

_OUTPUT, _CREATE = "lm_head.weight", "_create_rank_checkpoint"
# Every tensor-parallel rank has the whole of these, but the scripts would join the copies.
_WHOLE = (
    "word_embeddings.norm.weight",
    "word_embeddings.norm.bias",
    "self_attention.rotary_emb.inv_freq",
)
_NOT_FOR_LLAMA = {
    ("qkv", "thirds"): "Use tools/hf2megads_weight_converter.py with --to-hf-ckpt",
    ("rotary", "cosines"): "No model of transformers computes that, so keep it in the fork",
}


def _output_shards(checkpoint: Any) -> list[torch.Tensor]:
    """Returns each tensor-parallel rank's part of the output layer; none if that is tied."""
    names = {path: Path(path).name.partition("-")[0] for path in checkpoint.layer_files}
    last = max(names.values(), key=lambda name: int(name.rpartition("_")[2]), default=None)
    layers = [torch.load(path, map_location="cpu") for path in names if names[path] == last]
    return [layer[_OUTPUT] for layer in layers if _OUTPUT in layer]


def _layer_keys(theirs: Callable[[Any], list[str]], checkpoint: Any) -> list[str]:
    """Leaves out an untied output layer, which the script would take for the final norm."""
    checkpoint.output_shards = _output_shards(checkpoint)
    return theirs(checkpoint)[:-1] if checkpoint.output_shards else theirs(checkpoint)


def _untied(theirs: Function, checkpoint: Any, rank: int, stage: int, *args: Any) -> Any:
    state = theirs(checkpoint, rank, stage, *args)
    if checkpoint.output_shards and stage == checkpoint.pp_degree - 1:
        weight = torch.cat(checkpoint.output_shards).chunk(checkpoint.tp_degree)[rank].clone()
        state["model"]["language_model"]["output_layer"] = {"weight": weight}
        del state["model"]["word_embeddings_for_head"]
    return state


def _plan_untied(plan: Plan, module: ModuleType) -> None:
    def construct(theirs: Function, *args: Any, **kwargs: Any) -> None:
        patching.wrap(sys.modules["__main__"], _CREATE, _untied)
        theirs(*args, **kwargs)

    if patching.script_contains(f"def {_CREATE}") and not patching.script_contains("output_layer"):
        cls = module.DeepSpeedCheckpoint
        patching.expect(cls, "transformer_layers = self.layer_keys[1:-1]")
        plan.wrap(cls, "_get_layer_keys", _layer_keys)
        plan.wrap(cls, "__init__", construct)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    """Replaces _renest_sd, which cannot take the norm of --embed-layernorm."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        child, name = key.split(".", 1)
        nested.setdefault(child, {})[name] = value
    return nested


def _rank_checkpoint(theirs: Function, checkpoint: Any, *args: Any) -> Any:
    # BigScience's has a parameter that its caller skips, so every rank got the first one's weights.
    is_shifted = "checkpoint_path" in inspect.signature(theirs).parameters and len(args) == 3
    state = theirs(checkpoint, *[None] * is_shifted, *args)
    for name in ("norm.weight", "norm.bias"):  # which only the first stage has
        state["model"].get("word_embeddings_for_head", {}).pop(name, None)
    return state


def _open(theirs: Function, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    theirs(checkpoint, *args, **kwargs)
    saved = conventions.Saved(checkpoint.dir, checkpoint.get_args())
    values, given = conventions.read(saved), vars(saved.args)
    ranks, to_gpt2 = given["tensor_model_parallel_size"], patching.script_contains("GPT2Config")
    if weights := _interleaved(given, values):
        if to_gpt2:
            raise MegatronKernelsError(f"this script would scramble {weights} in making a GPT-2")
        if checkpoint.tp_degree != ranks:
            raise MegatronKernelsError(
                f"this script would scramble {weights} in joining the tensor-parallel ranks; "
                f"give --target_tp {ranks}"
            )
    if given.get("use_rotary_position_embeddings") and checkpoint.layer_files:
        # A pipeline model has true angles and fp32 positions. The flat model that will load the
        # result has them only if the record says so.
        conventions.write(saved.args, {"rotary": "angles", "positions": "fp32", **values})
    for script in map(sys.modules.get, ("__main__", "deepspeed_to_megatron")):
        if hasattr(script, _CREATE):
            patching.wrap(script, _CREATE, _rank_checkpoint)
            vars(script)["_renest_sd"] = _nested


def _interleaved(given: dict[str, Any], values: dict[str, Any]) -> str | None:
    """Names a weight that stacks several matrices on each rank, which joining would interleave."""
    if given.get("swiglu") or given.get("glu_activation"):
        return "the gated MLP's weights"
    # The fork began to order Q, K and V in thirds when it gained the FPDT option. In a checkpoint
    # with no record, that option's presence is the only sign of the order.
    is_ungrouped = given.get("num_key_value_heads") == given["num_attention_heads"]
    in_thirds = "ds_sequence_parallel_fpdt" in given and is_ungrouped
    return "Q, K and V" if values.get("qkv", "thirds" * in_thirds) == "thirds" else None


def _plan(plan: Plan, module: ModuleType) -> None:
    if patching.script_contains("DeepSpeedCheckpoint(") and any(
        map(patching.script_contains, (_CREATE, "def _create_transformer_layer_checkpoint"))
    ):
        plan.replace(module, "SEQUENTIAL_LAYERS", [*module.SEQUENTIAL_LAYERS, *_WHOLE])
        plan.wrap(module.DeepSpeedCheckpoint, "__init__", _open)


def _load_for_llama(theirs: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses a checkpoint that argonne-lcf's mds_to_hf.py would turn into another model."""
    state = theirs(path, *args, **kwargs)
    record = conventions.read(conventions.Saved(str(path), state.get("args")))
    for (name, value), remedy in _NOT_FOR_LLAMA.items():
        if record.get(name) == value:
            raise MegatronKernelsError(
                f"{path} has {conventions.describe(name, value)}, so this script would make "
                f"another model of it. {remedy}"
            )
    return state


def _plan_llama(plan: Plan, _: ModuleType) -> None:
    if patching.script_contains("torch.load(args.mds_checkpoint"):
        plan.wrap(torch, "load", _load_for_llama)


PATCHES = (
    Patch("converters", "transformers", _plan_llama),
    Patch("untied-converter", "deepspeed_checkpoint", _plan_untied),
    Patch("converters", "deepspeed_checkpoint", _plan),
    Patch("converters", "deepspeed.checkpoint.deepspeed_checkpoint", _plan),
)
