"""One file a fusion: its patches, when it applies, why it would not, and its warm-up calls."""

from megatron_kernels.megatron.fusions import (
    activations,
    cross_entropy,
    dropout_add,
    dropout_add_norm,
    flash,
    linear_bias,
    logits,
    norms,
    qkv,
    rotary,
    sdpa,
    softmax,
)

# Patches of one module are applied in this order, and a later one wraps an earlier one.
FUSIONS = (
    softmax.SOFTMAX,
    softmax.ATTENTION_DROPOUT,
    norms.NORM,
    activations.BIAS_GELU,
    activations.SWIGLU,
    activations.GLU,
    dropout_add.DROPOUT_ADD,
    dropout_add_norm.DROPOUT_ADD_NORM,
    dropout_add_norm.NEXT_NORM,
    cross_entropy.CROSS_ENTROPY,
    cross_entropy.ULYSSES_LOSS,
    logits.HALF_LOGITS,
    logits.LINEAR_CROSS_ENTROPY,
    rotary.ROTARY,
    linear_bias.LINEAR_BIAS,
    qkv.QKV,
    sdpa.SDPA,
    flash.FLASH_SDPA,
)
