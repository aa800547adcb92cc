// Stands in for the header of this name.
#pragma once

#include "common/bf16_rounding.h"

struct __nv_bfloat162 {
  uint32_t bits;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  const auto plain = [](float value) { return value != value ? mk::not_a_number : value; };
  return {mk::round_pair_to_bf16(plain(low), plain(high))};
}
