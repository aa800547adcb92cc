// IEEE half precision in software, since older host compilers have no _Float16.
#pragma once

#include <stdint.h>

#include "emulator/libm.h"

struct __half {
  uint16_t bits;
};

struct __half2 {
  __half low, high;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }

inline float __half2float(__half half) {
  const int exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
  const float magnitude = exponent == 31 ? (fraction ? __builtin_nanf("") : __builtin_inff())
                          : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                         : ldexpf(fraction, -24);
  return half.bits >> 15 ? -magnitude : magnitude;
}

inline __half __float2half_rn(float value) {
  const int sign = __builtin_signbit(value) ? 0x8000 : 0;
  const float magnitude = fabsf(value);
  if (value != value) return {0x7fff};
  if (magnitude >= 65520) return {uint16_t(sign | 0x7c00)};
  const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  // The leading one, and any carry from rounding, add into the exponent field.
  const int significand = int(rintf(ldexpf(magnitude, 10 - exponent)));
  return {uint16_t(sign | (((exponent + 14) << 10) + significand))};
}

inline __half2 __floats2half2_rn(float low, float high) {
  return {__float2half_rn(low), __float2half_rn(high)};
}
