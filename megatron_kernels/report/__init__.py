"""`megatron-kernels report`: the checks and the benchmark as one list of steps, in a time limit.

A worker process runs the steps. Its supervisor touches no GPU, so it outlives any kernel: it keeps
the clock and the results, and starts another worker after a crash.
"""
