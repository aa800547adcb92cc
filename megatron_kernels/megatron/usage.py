"""Which fused kernels a run will use, given the fork's arguments."""

from argparse import Namespace
from typing import Any

from megatron_kernels.megatron.patching import record

KERNELS = (
    "softmax",
    "attention-dropout",
    "norm",
    "bias-gelu",
    "swiglu",
    "dropout-add",
    "dropout-add-norm",
    "cross-entropy",
    "half-logits",
    "rotary",
)


def option(args: Namespace, name: str, default: Any = False) -> Any:
    """An argument that only some forks have."""
    return getattr(args, name, default)


def uses_rotary(args: Namespace) -> bool:
    kind = getattr(option(args, "position_embedding_type"), "name", None)
    return bool(option(args, "use_rotary_position_embeddings") or kind == "rotary")


def fused(args: Namespace) -> list[str]:
    return [name for name, reason in reasons_unfused(args).items() if reason is None]


def reasons_unfused(args: Namespace) -> dict[str, str | None]:
    """For each kernel that this model has a use for, why it will not run, or None if it will."""
    unused, switched = _unused(args), _switched_off(args)
    return {
        name: _reason(name, switched.get(name)) for name in KERNELS if not unused.get(name, False)
    }


def _reason(name: str, switch: str | None) -> str | None:
    if name in record.off:
        return "switched off"
    if name in record.refused:
        return record.refused[name]
    if switch or name in record.applied:
        return switch
    return "a patch or code that it builds on is absent"


def _unused(args: Namespace) -> dict[str, bool]:
    glu = option(args, "glu_activation", None)
    swiglu = option(args, "swiglu") or glu == "swiglu"
    return {
        "attention-dropout": not option(args, "attention_dropout"),
        "bias-gelu": bool(swiglu or glu or option(args, "squared_relu")),
        "swiglu": not swiglu,
        "half-logits": not (option(args, "fp16") or option(args, "bf16")),
        "rotary": not uses_rotary(args),
    }


def _switched_off(args: Namespace) -> dict[str, str | None]:
    def unless(name: str) -> str | None:
        return None if option(args, name, True) else f"--no-{name.replace('_', '-')}"

    def given(*names: str) -> str | None:
        return next((f"--{name.replace('_', '-')}" for name in names if option(args, name)), None)

    sdpa = "--attention sdpa" if "sdpa" in record.applied else None
    softmax = given("use_flash_attn") or sdpa or unless("masked_softmax_fusion")
    no_bias = None if option(args, "add_bias_linear", True) else "--disable-bias-linear"
    # Only where the fork has --swiglu do these take precedence over the fusion.
    other_gelu = given("openai_gelu", "onnx_safe") if hasattr(args, "swiglu") else None
    fpdt = given("ds_sequence_parallel_fpdt")
    dropout_add = fpdt or unless("bias_dropout_fusion")
    split_sequence = option(args, "ds_sequence_parallel_size", 1) > 1
    own_loss = fpdt or ("--ds-sequence-parallel-size" if split_sequence else None)
    return {
        "softmax": softmax,
        "attention-dropout": softmax,
        "norm": unless("layer_norm_fusion"),
        "bias-gelu": fpdt or no_bias or other_gelu or unless("bias_gelu_fusion"),
        "swiglu": fpdt,
        "dropout-add": dropout_add,
        "dropout-add-norm": dropout_add
        or unless("layer_norm_fusion")
        or given("sync_tp_duplicated_parameters")
        or ("--zero-stage 3" if option(args, "zero_stage") == 3 else None),
        "cross-entropy": own_loss,
        "half-logits": own_loss,
        "rotary": own_loss,
    }
