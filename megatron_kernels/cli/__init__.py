"""The `megatron-kernels` command: one module a subcommand."""
