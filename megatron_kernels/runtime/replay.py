"""Repeats a launch with new addresses, for a call that looks like an earlier one.

A training step makes the same few calls over and over, and the host's time for them counts. The
first of a kind is checked and laid out in full. Nothing else about it can differ the next time.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_kernels.backends import backend_for
from megatron_kernels.runtime.kernel import replays
from megatron_kernels.runtime.launch import VECTOR_BYTES, Launched

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MAX_REPLAYS = 1024  # shapes may change with every step
_LARGEST_OFFSET = 2**40  # in bytes; a view of a freed storage has its offset for an address


def signature(call: Any, tensor_slots: Sequence[int]) -> tuple[Any, list[Any]]:
    """Returns a call's replay key, and its arguments with an address for each tensor.

    The key has all that an op's checks and launch look at. It is None unless every tensor is a
    plain one that has its storage.
    """
    parts: list[Any] = [*call]
    addresses = [*call]
    for slot in tensor_slots:
        t = call[slot]
        if t is not None:
            if type(t) not in _PLAIN_TYPES or t.is_neg():
                return None, addresses
            try:
                address = addresses[slot] = t.data_ptr()
            except RuntimeError:  # it has no storage
                return None, addresses
            dtype = t.dtype
            may_be_freed = address < _LARGEST_OFFSET
            if may_be_freed and address == t.storage_offset() * dtype.itemsize and t.numel():
                return None, addresses
            parts[slot] = (t.shape, t.stride(), dtype, t.device, address % VECTOR_BYTES)
    return (*parts, type(call), backend_for(call[0])), addresses


class Replay(NamedTuple):
    launched: Launched
    device: torch.device
    layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # of the outputs
    # For each: its word in the kernel's arguments, the place of its tensor among the op's arguments
    # and outputs, and its distance in bytes from the start of that tensor.
    addresses: list[tuple[int, int, int]]

    def repeat(self, starts: list[Any]) -> Any:
        """Launches again into new outputs. `starts` has the addresses that `signature` gives."""
        (instance, earlier_words, partial_sums), device, layouts, addresses = self
        outputs = []
        for shape, strides, dtype in layouts:
            # The quickest of torch's ways to allocate.
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
        starts += map(Tensor.data_ptr, outputs)
        words = earlier_words[:]
        for word, tensor, offset in addresses:
            words[word] = starts[tensor] + offset
        instance.run(words, partial_sums)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def remember(key: Hashable, call: Any, outputs: Sequence[Tensor], launched: Launched) -> None:
    """Stores a launch for replay.

    It does nothing if an address is that of a temporary copy, or of two arguments.
    """
    places: dict[int, list[int]] = {}
    for place, tensor in enumerate((*call, *outputs)):
        if isinstance(tensor, Tensor):
            places.setdefault(tensor.data_ptr(), []).append(place)
    addresses = []
    for word in launched.instance.address_words:
        address = start = launched.words[word]
        if address == 0:
            continue
        if address not in places:  # an output may also be passed from its middle
            around = (t.data_ptr() for t in outputs if 0 < address - t.data_ptr() < t.nbytes)
            start = next(around, address)
        owners = places.get(start, [])
        if len(owners) != 1:
            return
        addresses.append((word, owners[0], address - start))
    if len(replays) >= _MAX_REPLAYS:
        replays.clear()
    layouts = [(tuple(t.shape), t.stride(), t.dtype) for t in outputs]
    replays[key] = Replay(launched, outputs[0].device, layouts, addresses).repeat
