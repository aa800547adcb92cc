from .global_vars import get_args
from .model.rotary_pos_embedding import RotaryEmbedding


def update_rotary_pos_emb(seq_length):
    args = get_args()
    embedding = RotaryEmbedding(int(args.kv_channels * args.rotary_percent))
    args.rotary_pos_emb = embedding(seq_length).to("cpu")
