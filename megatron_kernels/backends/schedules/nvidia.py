"""The schedules for NVIDIA GPUs.

For plain softmax and the norms, the shapes at the powers of two up to 16384 were the fastest for
simpler kernels of the same design on an H100. Masked softmax at 16384 keys takes 512x4 and not
1024x2, because two such blocks fit on a multiprocessor. The rest only fit the registers.

A register budget keeps enough blocks on a multiprocessor. tools/kernel_resources.py checks that
the compiler meets it without a spill.
"""

from megatron_kernels.backends.schedules.common import (
    RAGGED,
    RAGGED_CAUSAL,
    RAGGED_WITH_SUMS,
    STREAMED,
    TWO_VECTORS,
    any_row,
)
from megatron_kernels.backends.schedules.schedule import Schedule, Table

_FP32_WITH_SUMS = [
    Schedule(threads=16, vectors=1, prefetch=True),
    Schedule(threads=64, vectors=1, prefetch=True),
    Schedule(threads=128, vectors=1, prefetch=True),
    Schedule(threads=128, vectors=2, prefetch=True),
    Schedule(threads=256, vectors=2, prefetch=True),
    Schedule(threads=512, vectors=2, shared_sums=True),
    Schedule(threads=512, vectors=3, shared_sums=True),
    Schedule(threads=512, vectors=4, shared_sums=True),
    STREAMED,
]

_CAUSAL = Table(
    aligned=[
        Schedule(threads=16, vectors=1),
        Schedule(threads=32, vectors=2),
        Schedule(threads=32, vectors=4, registers=64),
        Schedule(threads=64, vectors=4, registers=64),
        Schedule(threads=128, vectors=4, registers=64),
        Schedule(threads=256, vectors=4, registers=64),
        Schedule(threads=512, vectors=4, registers=64),
        Schedule(threads=1024, vectors=4),
        STREAMED,
    ],
    fp32=TWO_VECTORS,
    ragged=RAGGED_CAUSAL,
)

TABLES = {
    "softmax": _CAUSAL,
    "causal_softmax_backward": _CAUSAL,
    "masked_softmax": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=32, vectors=2),
            Schedule(threads=64, vectors=2),
            Schedule(threads=128, vectors=2, registers=48),
            Schedule(threads=256, vectors=2, registers=48),
            Schedule(threads=512, vectors=2, registers=64),
            Schedule(threads=512, vectors=4, registers=64),
            Schedule(threads=1024, vectors=4),
            STREAMED,
        ],
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "softmax_backward": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=32, vectors=2),
            Schedule(threads=128, vectors=1),
            Schedule(threads=256, vectors=1),
            Schedule(threads=512, vectors=1),
            Schedule(threads=512, vectors=2, registers=40),
            Schedule(threads=512, vectors=4, registers=64),
            Schedule(threads=1024, vectors=4),
            STREAMED,
        ],
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "softmax_dropout": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=16, vectors=4, registers=80),
            Schedule(threads=32, vectors=4, registers=80),
            Schedule(threads=64, vectors=4, registers=80),
            Schedule(threads=128, vectors=4, registers=80),
            Schedule(threads=256, vectors=4, registers=64),
            Schedule(threads=512, vectors=4, registers=64),
            Schedule(threads=1024, vectors=4),
            STREAMED,
        ],
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "softmax_dropout_backward": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=16, vectors=4, registers=102),
            Schedule(threads=32, vectors=4, registers=102),
            Schedule(threads=64, vectors=4, registers=102),
            Schedule(threads=128, vectors=4, registers=102),
            Schedule(threads=256, vectors=4, registers=128),
            Schedule(threads=512, vectors=4),
            STREAMED,
        ],
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "norm": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=64, vectors=1),
            Schedule(threads=128, vectors=1, registers=32),
            Schedule(threads=128, vectors=2, registers=40),
            Schedule(threads=128, vectors=3, registers=40),
            Schedule(threads=256, vectors=2, registers=40),
            Schedule(threads=256, vectors=3, registers=40),
            Schedule(threads=512, vectors=2, registers=40),
            Schedule(threads=512, vectors=3, registers=40),
            Schedule(threads=512, vectors=4, registers=64),
            Schedule(threads=1024, vectors=4),
            STREAMED,
        ],
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "add_norm": Table(
        aligned=[
            Schedule(threads=16, vectors=1),
            Schedule(threads=64, vectors=1),
            Schedule(threads=128, vectors=1),
            Schedule(threads=128, vectors=2, registers=48),
            Schedule(threads=128, vectors=3, registers=64),
            Schedule(threads=256, vectors=2, registers=48),
            Schedule(threads=256, vectors=3, registers=64),
            Schedule(threads=512, vectors=2, registers=64),
            Schedule(threads=512, vectors=3, registers=64),
            Schedule(threads=512, vectors=4, registers=64),
            Schedule(threads=1024, vectors=4),
            STREAMED,
        ],
        fp32=TWO_VECTORS,
        ragged=RAGGED,
    ),
    "norm_backward": Table(
        aligned=[
            Schedule(threads=16, vectors=1, prefetch=True),
            Schedule(threads=64, vectors=1, prefetch=True),
            Schedule(threads=64, vectors=2, registers=128, prefetch=True),
            Schedule(threads=128, vectors=2, registers=128, prefetch=True),
            Schedule(threads=128, vectors=3, registers=168, prefetch=True),
            Schedule(threads=128, vectors=4, prefetch=True),
            Schedule(threads=256, vectors=3, registers=128, prefetch=True),
            Schedule(threads=256, vectors=4, prefetch=True),
            Schedule(threads=384, vectors=4, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=4, prefetch=True, shared_sums=True),
            STREAMED,
        ],
        fp32=_FP32_WITH_SUMS,
        ragged=RAGGED_WITH_SUMS,
    ),
    "norm_backward_from_output": Table(
        aligned=[
            Schedule(threads=16, vectors=1, prefetch=True),
            Schedule(threads=64, vectors=1, prefetch=True),
            Schedule(threads=64, vectors=2, registers=128, prefetch=True),
            Schedule(threads=128, vectors=2, registers=128, prefetch=True),
            Schedule(threads=128, vectors=3, registers=168, prefetch=True),
            Schedule(threads=256, vectors=2, registers=128, prefetch=True),
            Schedule(threads=384, vectors=2, prefetch=True),
            Schedule(threads=512, vectors=2, prefetch=True),
            Schedule(threads=384, vectors=4, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=4, shared_sums=True),
            STREAMED,
        ],
        fp32=_FP32_WITH_SUMS,
        ragged=RAGGED_WITH_SUMS,
    ),
    "add_norm_backward": Table(
        aligned=[
            Schedule(threads=16, vectors=1, prefetch=True),
            Schedule(threads=64, vectors=1, prefetch=True),
            Schedule(threads=128, vectors=1, registers=96, prefetch=True),
            Schedule(threads=128, vectors=2, registers=128, prefetch=True),
            Schedule(threads=192, vectors=2, prefetch=True),
            Schedule(threads=256, vectors=2, registers=128, prefetch=True, shared_sums=True),
            Schedule(threads=384, vectors=2, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=2, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=3, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=4, shared_sums=True),
            STREAMED,
        ],
        fp32=_FP32_WITH_SUMS,
        ragged=RAGGED_WITH_SUMS,
    ),
    "add_norm_backward_from_output": Table(
        aligned=[
            Schedule(threads=16, vectors=1, prefetch=True),
            Schedule(threads=64, vectors=1, prefetch=True),
            Schedule(threads=128, vectors=1, registers=96, prefetch=True),
            Schedule(threads=128, vectors=2, registers=128, prefetch=True),
            Schedule(threads=192, vectors=2, registers=168, prefetch=True),
            Schedule(threads=256, vectors=2, registers=128, prefetch=True, shared_sums=True),
            Schedule(threads=384, vectors=2, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=2, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=3, prefetch=True, shared_sums=True),
            Schedule(threads=512, vectors=4, shared_sums=True),
            STREAMED,
        ],
        fp32=_FP32_WITH_SUMS,
        ragged=RAGGED_WITH_SUMS,
    ),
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
    "redo": any_row(Schedule(threads=32, vectors=1, tier="streamed")),
    "rotary": any_row(Schedule(threads=4, vectors=1, tier="streamed")),
}
