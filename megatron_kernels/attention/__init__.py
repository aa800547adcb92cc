"""The vendors' fused attention, chosen by a trial on the device. We have no kernel of our own.

Tensors are [sequence, batch, heads, features]. K and V may have fewer heads than Q.
"""
