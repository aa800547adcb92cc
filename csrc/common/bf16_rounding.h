// Rounding to bf16, for devices that have no instruction for it. Needs MK_DEVICE.
#pragma once

#include "common/types.h"

namespace mk {

// To nearest, ties to even. NaN is set apart because the carry could turn it into infinity.
MK_DEVICE uint32_t round_to_bf16(float value) {
  uint32_t bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

}  // namespace mk
