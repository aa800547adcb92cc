import importlib

from .enums import PositionEmbeddingType

DEFAULTS = {
    "position_embedding_type": "absolute",
    "glu_activation": None,
    "loss_on_targets_only": False,
    "reweight_loss_based_on_position_frequency": False,
}


def complete(args):
    args.position_embedding_type = PositionEmbeddingType[args.position_embedding_type]
    args.bias_gelu_fusion &= not args.glu_activation
    return args


def tensor_parallel_package():
    return importlib.import_module("megatron.mpu")
