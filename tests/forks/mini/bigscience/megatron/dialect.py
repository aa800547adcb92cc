from .enums import PositionEmbeddingType

DEFAULTS = {"position_embedding_type": "absolute", "glu_activation": None}


def complete(args):
    args.position_embedding_type = PositionEmbeddingType[args.position_embedding_type]
    args.bias_gelu_fusion &= not args.glu_activation
    return args
