"""Reads which model a checkpoint of Megatron Bridge holds, such as one imported from Hugging Face.

Such a checkpoint has a `run_config.yaml` in place of Megatron-LM's arguments. Megatron-LM never
reads that file, so it would load the weights into any model that has their shapes.
"""

import importlib
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_kernels.megatron.patching import conventions

# Settings that change the function, with which a load can succeed all the same, and their flags.
_FLAGS = {
    "num_layers": "--num-layers",
    "num_attention_heads": "--num-attention-heads",
    "num_query_groups": "--group-query-attention --num-query-groups",
    "kv_channels": "--kv-channels",
    "vocab_size": "--padded-vocab-size",
    "share_embeddings_and_output_weights": "--untie-embeddings-and-output-weights",
    "normalization": "--normalization",
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "qk_layernorm": "--qk-layernorm",
    "add_bias_linear": "--disable-bias-linear",
    "add_qkv_bias": "--add-qkv-bias",
    "position_embedding_type": "--position-embedding-type",
    "rotary_base": "--rotary-base",
    "rotary_percent": "--rotary-percent",
    "rotary_interleaved": "--rotary-interleaved",
    "window_size": "--window-size",
}
_ROUTER = ("topk", "pre_softmax", "score_function", "topk_scaling_factor", "enable_expert_bias")
_ROUTER_FLAGS = {f"moe_router_{x}": f"--moe-router-{x.replace('_', '-')}" for x in _ROUTER}


def read_model(folder: str) -> dict[str, Any]:
    """Returns the model's settings under core's names, or none if Bridge did not save it."""
    files = sorted(Path(folder).glob("iter_*/run_config.yaml"))
    if not files:
        return {}
    model = importlib.import_module("yaml").safe_load(files[-1].read_text("utf-8"))["model"]
    return {**model.get("transformer", {}), **model}  # Bridge 0.8 nests core's config


def as_record(model: Mapping[str, Any]) -> Namespace:
    """Returns the arguments that `run` would have saved with this model, as far as they record."""
    factor = model.get("rope_scaling_factor", 8) if model.get("rope_scaling") else 1
    values = {
        "rope-factor": model.get("scale_factor", factor),  # its name in Bridge 0.2
        "interpolation": model.get("seq_len_interpolation_factor") or 1,
        "clamp": model.get("activation_func_clamp_value") or 0,
    }
    conventions.write(args := Namespace(), values)
    return args


def differences(saved: Mapping[str, Any], built: Mapping[str, Any]) -> Iterator[str]:
    """Yields a phrase for each setting in which the job's model is not the checkpoint's."""
    flags = _FLAGS | (_ROUTER_FLAGS if saved.get("num_moe_experts") else {})
    if saved.get("should_pad_vocab"):  # so its size depends on the number of ranks
        del flags["vocab_size"]
    if saved.get("add_bias_linear"):  # which gives Q, K and V a bias too
        del flags["add_qkv_bias"]
    for name in sorted(flags.keys() & saved.keys() & built.keys()):
        value = list(built[name]) if isinstance(built[name], tuple) else built[name]
        if saved[name] != value:
            yield f"{name} is {saved[name]} there and {value} here ({flags[name]})"
