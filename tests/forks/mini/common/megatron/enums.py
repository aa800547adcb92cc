from enum import Enum

AttnMaskType = Enum("AttnMaskType", "padding causal prefix")
AttnType = Enum("AttnType", "self_attn cross_attn")
LayerType = Enum("LayerType", "encoder decoder")
PositionEmbeddingType = Enum("PositionEmbeddingType", "rotary absolute alibi")
