"""A small megatron-core model that trains with and without the kernels, as a first run."""
