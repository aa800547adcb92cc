"""The ways to attend, which all forks share. Tensors are [sequence, batch, heads, features]."""
