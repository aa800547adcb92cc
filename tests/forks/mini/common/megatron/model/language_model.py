def parallel_lm_logits(hidden, weight, parallel_output):
    return hidden @ weight.T
