"""apex's extension that adds a weight's gradient to its sum, in plain torch."""


def wgrad_gemm_accum_fp32(x, dy, total):
    x, dy = (each.detach().flatten(0, -2).float() for each in (x, dy))
    total.data += dy.T @ x


wgrad_gemm_accum_fp16 = wgrad_gemm_accum_fp32
