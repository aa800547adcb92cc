// Dropout from Philox4x32-10. Whether an element is kept depends only on the seed and on its
// position in the contiguous output, so backward regenerates the bits and no mask is stored.
#pragma once

#include "common/vector.h"

namespace mk {

struct PhiloxWords {
  uint32_t at[4];
};

MK_DEVICE PhiloxWords philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  PhiloxWords c{uint32_t(counter_low), uint32_t(counter_low >> 32), uint32_t(counter_high),
                uint32_t(counter_high >> 32)};
  MK_UNROLL
  for (int round = 0; round < 10; ++round) {
    const WordPair first = multiply_wide(0xD2511F53u, c.at[0]);
    const WordPair third = multiply_wide(0xCD9E8D57u, c.at[2]);
    c = {third.high ^ c.at[1] ^ key0, third.low, first.high ^ c.at[3] ^ key1, first.low};
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return c;
}

class Dropout {
 public:
  struct Params {
    const uint64_t* seed;  // two words on the device, so that a graph replay sees new ones; or null
    uint32_t threshold;    // an element is dropped if its 16 bits are below the top 16 of these
    float keep_scale;
  };

  MK_DEVICE explicit Dropout(const Params& p)
      : p_(p), start_(p.seed ? p.seed[0] : 0), call_(p.seed ? p.seed[1] : 0) {}

  // `position` is that of the first element, and a multiple of N. One Philox call serves eight.
  // Dropping multiplies by zero, as torch does, so that an overflow still reaches the loss scaler.
  template <int N>
  MK_DEVICE Floats<N> operator()(const Floats<N>& values, int64_t position) const {
    if (!p_.seed) return values;
    // The seed picks a stretch of the 128-bit counter. With a fixed key, round keys are constants.
    const PhiloxWords words = philox(0, start_ + uint64_t(position) / 8, call_);
    const bool upper = N == 4 && position % 8 != 0;
    return Floats<N>::from([&](int j) MK_INLINE {
      const uint32_t word = upper ? words.at[(2 + j / 2) % 4] : words.at[j / 2];
      return values[j] * ((j % 2 ? word : word << 16) >= p_.threshold ? p_.keep_scale : 0.0f);
    });
  }

 private:
  const Params& p_;
  uint64_t start_, call_;
};

}  // namespace mk
