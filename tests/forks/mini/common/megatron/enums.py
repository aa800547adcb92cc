from enum import Enum

AttnMaskType = Enum("AttnMaskType", "padding causal prefix")
AttnType = Enum("AttnType", "self_attn cross_attn")
PositionEmbeddingType = Enum("PositionEmbeddingType", "rotary absolute alibi")
