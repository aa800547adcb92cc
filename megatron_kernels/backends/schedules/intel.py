"""The schedules for Intel GPUs. They fit the registers and local memory, and are not tuned.

A work-item has 128 registers in a sub-group of 16, whatever the size of its work-group.
"""

from megatron_kernels.backends.schedules.common import HEADS, RAGGED, STREAMED, TWO_VECTORS, any_row
from megatron_kernels.backends.schedules.schedule import Schedule, Table

_ROWS = Table(
    aligned=[
        Schedule(threads=16, vectors=1),
        Schedule(threads=32, vectors=2),
        Schedule(threads=32, vectors=4),
        Schedule(threads=64, vectors=4),
        Schedule(threads=128, vectors=4),
        Schedule(threads=256, vectors=4),
        Schedule(threads=512, vectors=4),
        Schedule(threads=1024, vectors=4),
        STREAMED,
    ],
    fp32=TWO_VECTORS,
    ragged=RAGGED,
)

_ROWS_WITH_SUMS = Table(
    aligned=[
        Schedule(threads=16, vectors=1, prefetch=True),
        Schedule(threads=64, vectors=1, prefetch=True),
        Schedule(threads=128, vectors=1, prefetch=True),
        Schedule(threads=256, vectors=1, prefetch=True),
        Schedule(threads=512, vectors=1, prefetch=True),
        Schedule(threads=1024, vectors=1, prefetch=True),
        Schedule(threads=768, vectors=2, shared_sums=True),
        Schedule(threads=1024, vectors=2, shared_sums=True),
        STREAMED,
    ],
    fp32=[
        Schedule(threads=16, vectors=1),
        Schedule(threads=64, vectors=1),
        Schedule(threads=128, vectors=1),
        Schedule(threads=256, vectors=1),
        Schedule(threads=512, vectors=1),
        Schedule(threads=1024, vectors=1),
        Schedule(threads=768, vectors=2, shared_sums=True),
        Schedule(threads=1024, vectors=2, shared_sums=True),
        STREAMED,
    ],
    ragged=[
        Schedule(threads=16, vectors=2),
        Schedule(threads=128, vectors=2),
        Schedule(threads=192, vectors=2),
        Schedule(threads=384, vectors=2),
        Schedule(threads=768, vectors=2, shared_sums=True),
        Schedule(threads=768, vectors=3, shared_sums=True),
        STREAMED,
    ],
)

TABLES = {
    "softmax": _ROWS,
    "causal_softmax_backward": _ROWS,
    "masked_softmax": _ROWS,
    "softmax_backward": _ROWS,
    "softmax_dropout": _ROWS,
    "softmax_dropout_backward": Table(
        aligned=TWO_VECTORS,
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "norm": _ROWS,
    "add_norm": _ROWS,
    "norm_backward": _ROWS_WITH_SUMS,
    "norm_backward_from_output": _ROWS_WITH_SUMS,
    "add_norm_backward": _ROWS_WITH_SUMS,
    "add_norm_backward_from_output": _ROWS_WITH_SUMS,
    # Elementwise kernels: each thread has 64 bytes or more in flight.
    "one_input": any_row(Schedule(threads=32, vectors=4, tier="tiled")),
    "two_inputs": any_row(Schedule(threads=32, vectors=2, tier="tiled")),
    "one_input_with_sums": any_row(Schedule(threads=32, vectors=4, tier="tiled")),
    "inputs_with_sums": Table(
        aligned=[Schedule(threads=32, vectors=2, registers=168, prefetch=True, tier="tiled")],
        fp32=[Schedule(threads=32, vectors=2, prefetch=True, tier="tiled")],
        ragged=[Schedule(threads=32, vectors=2, prefetch=True, tier="tiled")],
    ),
    "cross_entropy": any_row(Schedule(threads=256, vectors=4, tier="streamed")),
    "redo": any_row(Schedule(threads=16, vectors=1, tier="streamed")),
    "weighted_gate_backward": any_row(Schedule(threads=32, vectors=2, tier="streamed")),
    "places": any_row(Schedule(threads=8, vectors=1, tier="streamed")),
    "spread": any_row(Schedule(threads=32, vectors=4, tier="tiled")),
    "collect": any_row(Schedule(threads=32, vectors=2, tier="tiled")),
    "collect_backward": any_row(Schedule(threads=64, vectors=4, tier="streamed")),
    "qkv": HEADS,
    "qkv_backward": HEADS,
    "rotary": any_row(Schedule(threads=4, vectors=1, tier="streamed")),
}
