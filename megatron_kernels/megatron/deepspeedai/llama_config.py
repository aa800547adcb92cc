"""Says why a fork's arguments would not compute the model of a Hugging Face config."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

_FAMILY = ("llama", "mistral")  # whose weights and arithmetic the fork's converter knows


def obstacle(config: Any, args: Namespace) -> str | None:
    if missing := next(_missing_features(config, args), None):
        return f"this fork cannot convert this model: it {missing}"
    if args.no_pipeline_parallel or not args.deepspeed or args.zero_stage > 1:
        return (
            "the converter needs the pipeline model: give --deepspeed, without "
            "--no-pipeline-parallel, and with --zero-stage 0 or 1"
        )
    if flags := missing_flags(config, args):
        return (
            "these arguments describe another model than its config.json. Here and in training, "
            f"give {' '.join(flags)}"
        )
    return None


def missing_flags(config: Any, args: Namespace) -> list[str]:
    return [flag for flag, is_met in _requirements(config, args) if not is_met]


def _rotary(config: Any) -> dict[str, Any]:
    """Returns a config's rotary settings as one dictionary, for any version of transformers.

    Version 5 has moved the base into the dictionary that had only the scaling.
    """
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    return {"rope_theta": getattr(config, "rope_theta", None), **(given or {})}


def _missing_features(config: Any, args: Namespace) -> Iterator[str]:
    if config.model_type not in _FAMILY:
        yield f"is a {config.model_type}, and the converter knows only {' and '.join(_FAMILY)}"
    rotary = _rotary(config)
    if (kind := rotary.get("rope_type") or rotary.get("type", "default")) != "default":
        yield f"scales its rotary embedding ({kind}), which the fork cannot"
    if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        yield "has biases, which the converter leaves out"
    if config.hidden_act != "silu":
        yield f"has the activation {config.hidden_act}, and the fork's gate is SiLU"
    features = config.hidden_size // config.num_attention_heads
    if (getattr(config, "head_dim", None) or features) != features:
        yield "has heads whose widths do not add up to its own"
    if (window := getattr(config, "sliding_window", None)) and window < args.seq_length:
        yield f"attends to a window of {window} tokens. Give --seq-length {window} or less"
    if config.num_key_value_heads % args.tensor_model_parallel_size:
        yield (
            f"has {config.num_key_value_heads} K and V heads. Give a --tensor-model-parallel-size "
            "that divides that number"
        )


def _requirements(config: Any, args: Namespace) -> Iterator[tuple[str, bool]]:
    """Yields each flag that the model needs, and whether the arguments have its effect."""
    values = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
        "kv_channels": config.hidden_size // config.num_attention_heads,
        "normalization": "rmsnorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "rotary_percent": 1,
    }
    for name, value in values.items():
        yield f"--{name.replace('_', '-')} {value}", getattr(args, name) == value
    theta = _rotary(config)["rope_theta"]
    yield f"--rotary-position-embeddings-theta {theta:.0f}", args.rope_theta == theta
    yield "--use-rotary-position-embeddings", args.use_rotary_position_embeddings
    yield "--swiglu", args.swiglu
    yield "--disable-bias-linear", not args.add_bias_linear
    is_untied = args.untie_embeddings_and_output_weights
    yield "--untie-embeddings-and-output-weights", is_untied or config.tie_word_embeddings
    yield vocabulary_flag(config, args), args.padded_vocab_size >= config.vocab_size
    for name in ("apply_layernorm_1p", "apply_residual_connection_post_layernorm"):
        yield f"(without --{name.replace('_', '-')})", not getattr(args, name)


def vocabulary_flag(config: Any, args: Namespace) -> str:
    """Returns the flag with which the fork pads its vocabulary to the model's, and no further."""
    share = -(-config.vocab_size // args.tensor_model_parallel_size)
    return f"--make-vocab-size-divisible-by {share}"
