"""`python -m megatron_kernels` is the `megatron-kernels` command."""

from megatron_kernels.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
