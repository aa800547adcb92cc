import importlib

DEFAULTS = {
    "num_key_value_heads": 4,
    "normalization": "layernorm",
    "rotary_percent": 1.0,
    "ds_sequence_parallel_size": 1,
    "recompute_granularity": None,
    "add_bias_linear": True,
    "mem_efficient_ln": True,
    "swiglu": False,
    "squared_relu": False,
    "use_rotary_position_embeddings": False,
    "no_pipeline_parallel": False,
    "untie_embeddings_and_output_weights": False,
    "force_ds_sequence_parallel": False,
    "use_flash_attn_v2": False,
    "use_flash_attn_builder": False,
    "use_flash_attn_triton": False,
}


def complete(args):
    args.bias_gelu_fusion &= args.add_bias_linear
    return args


def tensor_parallel_package():
    return importlib.import_module("megatron.core.tensor_parallel")
