import argparse
import os

import torch

from .dialect import DEFAULTS

SHARED = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "seq_length": 24,
    "micro_batch_size": 2,
    "global_batch_size": 2,
    "train_iters": 1,
    "lr": 1e-3,
    "seed": 1234,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "curriculum_seqlen": 0,
    "generate": 0,
    "save": None,
    "load": None,
    "deepspeed_config": None,
    "deepspeed": False,
    "bf16": False,
    "fp16": False,
    "fp32_residual_connection": False,
    "reset_attention_mask": False,
    "checkpoint_activations": False,
    "prefix_lm": False,
    "apply_residual_connection_post_layernorm": False,
    "masked_softmax_fusion": True,
    "bias_gelu_fusion": True,
    "bias_dropout_fusion": True,
}


def parse_args(extra_args_provider=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in (SHARED | DEFAULTS).items():
        flag = name.replace("_", "-")
        if isinstance(default, bool):
            action = "store_false" if default else "store_true"
            parser.add_argument(f"--{'no-' * default}{flag}", dest=name, action=action)
        else:
            kind = str if default is None else type(default)
            parser.add_argument(f"--{flag}", type=kind, default=default)
    args = parser.parse_args()
    args.rank, args.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    args.data_parallel_size = 1
    args.params_dtype = torch.bfloat16 if args.bf16 else torch.half if args.fp16 else torch.float
    args.ffn_hidden_size = 2 * args.hidden_size
    args.kv_channels = args.hidden_size // args.num_attention_heads
    return args
