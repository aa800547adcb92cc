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
from megatron_kernels.runtime.launch import Launched

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MAX_REPLAYS = 4096  # shapes may change with every step


def signature(call: Any, tensor_slots: Sequence[int]) -> Hashable:
    """All that an op's checks and launch look at. None for anything but plain, dense tensors."""
    parts: list[Any] = [*call, type(call)]
    for slot in tensor_slots:
        t = call[slot]
        if t is not None:
            if type(t) not in _PLAIN_TYPES or t.is_neg():
                return None
            try:
                address = t.data_ptr()
            except RuntimeError:  # it has no storage
                return None
            parts[slot] = (t.shape, t.stride(), t.dtype, t.device, address % 16 if address else -1)
    return (*parts, backend_for(call[0]))


class Replay(NamedTuple):
    launched: Launched
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and dtype
    device: torch.device
    sources: list[tuple[int, int, int]]  # of each address: its field, its tensor and an offset

    def repeat(self, call: Any) -> Any:
        (instance, rows, sums, fields), shapes, device, sources = self
        # The quickest of torch's ways to allocate.
        outputs = [torch.empty_strided(n, s, dtype=dtype, device=device) for n, s, dtype in shapes]
        tensors = (*call, *outputs)
        values: list[Any] = [*sums, *fields]
        for field, tensor, offset in sources:
            values[field] = tensors[tensor].data_ptr() + offset
        instance.run(rows, values[: len(sums)], values[len(sums) :])
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def remember(key: Hashable, call: Any, outputs: Sequence[Tensor], launched: Launched) -> None:
    """Does nothing if an address is that of a temporary copy, or of two arguments."""
    # An argument is passed from its start. An output may also be passed from its middle.
    spans = [(t.data_ptr(), 1) if isinstance(t, Tensor) else (0, 0) for t in call]
    spans += [(t.data_ptr(), t.nbytes) for t in outputs]
    values, sources = [*launched.sums, *launched.fields], []
    for field in launched.instance.address_fields:
        if address := int(values[field]):
            owners = [i for i, (start, size) in enumerate(spans) if 0 <= address - start < size]
            if len(owners) != 1:
                return
            sources.append((field, owners[0], address - spans[owners[0]][0]))
    if len(replays) >= _MAX_REPLAYS:
        replays.clear()
    shapes = [(tuple(t.shape), t.stride(), t.dtype) for t in outputs]
    replays[key] = Replay(launched, shapes, outputs[0].device, sources).repeat
