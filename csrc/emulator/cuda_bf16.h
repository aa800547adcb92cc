// Stands in for the header of this name.
#pragma once

#include "common/bf16_rounding.h"

struct __nv_bfloat162 {
  uint32_t bits;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {mk::round_to_bf16(low) | mk::round_to_bf16(high) << 16};
}
