"""The kernels round to bf16 as torch does, also on the devices that have no instruction for it."""

import pytest
import torch
from op_checks import on_64_lanes

import megatron_kernels as mk

TIES = [0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0x3FFF8000]
LARGEST = [0x7F7F7FFF, 0x7F7F8000, 0x7F800000]
NANS = [0x7FC00000, 0x7FFFFFFF, 0x7FFF8000, 0x7F800001]  # a carry would make zero or infinity


@on_64_lanes
@pytest.mark.parametrize("cols", [256, 255])
def test_ties_overflows_and_every_nan(device, cols):
    bits = torch.tensor(TIES + LARGEST + NANS, dtype=torch.int32).view(torch.float32)
    bias = torch.ones(cols)
    bias[: 24 * 9 : 9] = torch.cat([bits, -bits])  # at each place in a vector, among plain values
    x = torch.zeros(3, cols, dtype=torch.bfloat16, device=device)
    y = mk.layer_norm(x, cols, torch.ones(cols, device=device), bias.to(device))
    torch.testing.assert_close(
        y.cpu(), bias.bfloat16().expand(3, -1), rtol=0, atol=0, equal_nan=True
    )
