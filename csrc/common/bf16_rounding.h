// Rounding to bf16, for devices that have no instruction for it. Needs MK_DEVICE.
#pragma once

#include "common/types.h"

namespace mk {

// To nearest, ties to even, in the upper half of the result. The carry could turn a NaN into
// infinity or zero, unless it is `not_a_number`.
MK_DEVICE uint32_t round_to_bf16(float value) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits + 0x7fffu + (bits >> 16 & 1);
}

MK_DEVICE uint32_t round_pair_to_bf16(float low, float high) {
  return round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xffff0000u);
}

}  // namespace mk
