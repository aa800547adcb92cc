// Element types, and the compiler hints that every vendor's primitives build on.
#pragma once

#include <stdint.h>

// A lambda that is called and not inlined would move the row it captures out of registers.
#define MK_INLINE __attribute__((always_inline))
#define MK_UNROLL _Pragma("unroll")

namespace mk {

// Bit patterns only: the vendors' own 16-bit types differ from one toolkit version to the next.
struct fp16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};
using fp32 = float;

struct FloatPair {
  float low, high;
};

struct WordPair {
  uint32_t low, high;
};

constexpr int lanes = MK_LANES;
constexpr float infinity = __builtin_huge_valf();
constexpr float not_a_number = __builtin_nanf("");
constexpr float log2_e = 1.4426950408889634f;

}  // namespace mk
