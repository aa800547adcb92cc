def attention_mask_func(scores, mask):
    queries, keys = scores.shape[-2:]
    return scores.masked_fill(mask[..., :queries, :keys], -10000.0)
