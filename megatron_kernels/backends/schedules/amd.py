"""The schedules for AMD GPUs. They fit the registers and 64 KiB of LDS, and are not tuned."""

from megatron_kernels.backends.schedules.common import (
    HEADS,
    RAGGED,
    RAGGED_CAUSAL,
    RAGGED_WITH_SUMS,
    STREAMED,
    TWO_VECTORS,
    any_row,
)
from megatron_kernels.backends.schedules.schedule import Schedule, Table

# A row has a whole wave of 64 from 512 columns on.
_ROWS = Table(
    aligned=[
        Schedule(threads=16, vectors=1),
        Schedule(threads=64, vectors=1),
        Schedule(threads=64, vectors=2),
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

# A causal row skips half its work, and dropout adds some for each row. Either way, what a wave does
# once a row would dominate a short one, so several share a wave.
_SHORT_ROWS_SHARING = _ROWS._replace(
    aligned=[
        Schedule(threads=16, vectors=1),
        Schedule(threads=16, vectors=4),
        Schedule(threads=32, vectors=4),
        *_ROWS.aligned[3:],
    ]
)
_CAUSAL = _SHORT_ROWS_SHARING._replace(ragged=RAGGED_CAUSAL)

# With 64 KiB of LDS, the column sums of the widest rows stay partly in registers, of which 512
# threads may have 256 each.
_ROWS_WITH_SUMS = Table(
    aligned=[
        Schedule(threads=16, vectors=1, prefetch=True),
        Schedule(threads=64, vectors=1, prefetch=True),
        Schedule(threads=128, vectors=1, prefetch=True),
        Schedule(threads=256, vectors=1, prefetch=True),
        Schedule(threads=256, vectors=2, prefetch=True),
        Schedule(threads=256, vectors=3, prefetch=True),
        Schedule(threads=512, vectors=2, prefetch=True),
        Schedule(threads=512, vectors=3, prefetch=True, shared_sums=True),
        Schedule(threads=512, vectors=4, shared_sums=True),
        STREAMED,
    ],
    fp32=[
        Schedule(threads=16, vectors=1, prefetch=True),
        Schedule(threads=64, vectors=1, prefetch=True),
        Schedule(threads=128, vectors=1, prefetch=True),
        Schedule(threads=256, vectors=1, prefetch=True),
        Schedule(threads=256, vectors=2, prefetch=True),
        Schedule(threads=512, vectors=2, prefetch=True),
        Schedule(threads=512, vectors=3, shared_sums=True),
        Schedule(threads=512, vectors=4, shared_sums=True),
        STREAMED,
    ],
    ragged=RAGGED_WITH_SUMS,
)

# Left alone, clang 22 gives each of these one or two registers too many for this many waves.
# A launch bound alone makes three spill, hence `opaque()` in softmax.h and vector.h.
GFX90A_WAVES = {
    "softmax_forward-bf16-dropout-resident16x4": 32,
    "softmax_forward-bf16-dropout-resident32x4": 32,
    "norm_backward-bf16-bf16-bf16-bf16-rms-resident16x1-prefetch": 20,
    "norm_backward-bf16-bf16-bf16-bf16-rms-from_output-resident256x2-prefetch": 20,
    "dropout_add_norm_backward-bf16-bf16-bf16-bf16-streamed512x1": 24,
}

TABLES = {
    "softmax": _CAUSAL,
    "causal_softmax_backward": _CAUSAL,
    "masked_softmax": _ROWS,
    "softmax_backward": _ROWS,
    "softmax_dropout": _SHORT_ROWS_SHARING,
    "softmax_dropout_backward": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=16, vectors=4),
            Schedule(threads=32, vectors=4),
            *TWO_VECTORS[3:],
        ],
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
    "one_input": any_row(Schedule(threads=64, vectors=4, tier="tiled")),
    "two_inputs": any_row(Schedule(threads=64, vectors=2, tier="tiled")),
    "one_input_with_sums": any_row(Schedule(threads=64, vectors=4, tier="tiled")),
    "inputs_with_sums": Table(
        aligned=[Schedule(threads=64, vectors=2, registers=168, prefetch=True, tier="tiled")],
        fp32=[Schedule(threads=64, vectors=2, prefetch=True, tier="tiled")],
        ragged=[Schedule(threads=64, vectors=2, prefetch=True, tier="tiled")],
    ),
    "cross_entropy": any_row(Schedule(threads=256, vectors=4, tier="streamed")),
    "redo": any_row(Schedule(threads=64, vectors=1, tier="streamed")),
    "weighted_gate_backward": any_row(Schedule(threads=32, vectors=3, tier="streamed")),
    "places": any_row(Schedule(threads=8, vectors=1, tier="streamed")),
    "spread": any_row(Schedule(threads=64, vectors=4, tier="tiled")),
    "collect": any_row(Schedule(threads=64, vectors=2, tier="tiled")),
    "collect_backward": any_row(Schedule(threads=64, vectors=4, tier="streamed")),
    "qkv": HEADS,
    "qkv_backward": HEADS,
    "rotary": any_row(Schedule(threads=4, vectors=1, tier="streamed")),
}
