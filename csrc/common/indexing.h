// From a row's number to its place in strided or broadcast tensors, with no division instruction.
#pragma once

#include "common/types.h"

namespace mk {

// Granlund and Montgomery's division by an invariant, exact for every 32-bit dividend.
struct Divisor {
  uint32_t value, multiplier, shift;

  MK_DEVICE uint32_t divide(uint32_t dividend) const {
    return uint32_t((uint64_t(multiply_high(dividend, multiplier)) + dividend) >> shift);
  }
};

// The leading axes that N tensors share. With `span` the rows in one step along an axis, an offset
// is the sum of row / span * jump over the axes: no remainder is needed, and no term waits for
// another. A jump is the axis's stride, less what the faster axes have added by then.
template <int N>
struct RowMap {
  static constexpr int max_rank = 5;

  struct Axis {
    Divisor span;
    int64_t jumps[N];
  };

  struct Offsets {
    int64_t at[N];
    MK_DEVICE int64_t operator[](int tensor) const { return at[tensor]; }
  };

  int rank;
  Axis axes[max_rank];

  MK_DEVICE Offsets locate(uint32_t row) const {
    Offsets offsets{};
    MK_UNROLL
    for (int a = 0; a < max_rank; ++a) {
      const uint32_t steps = a == 0 ? row : axes[a].span.divide(row);
      MK_UNROLL
      for (int n = 0; n < N; ++n) offsets.at[n] += int64_t(steps) * axes[a].jumps[n];
      if (a + 1 == rank) break;
    }
    return offsets;
  }
};

// A matrix whose rows are each contiguous.
template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride;

  MK_DEVICE const T* operator[](int64_t row) const { return data + row * row_stride; }
};

}  // namespace mk
