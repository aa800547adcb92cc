"""The kernels' unit tests. They ship in the package, so that users can run them on their GPUs."""
