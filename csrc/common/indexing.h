// From a row's number to its place in strided or broadcast tensors, with no division instruction.
#pragma once

#include "common/types.h"

namespace mk {

// Exact while dividend * value < 2^64.
struct Divisor {
  int64_t value;
  uint64_t inverse;  // 2^64 / value, rounded up; unused for 1

  MK_DEVICE int64_t divide(int64_t dividend) const {
    return value == 1 ? dividend : int64_t(multiply_high(uint64_t(dividend), inverse));
  }
};

// The leading axes that N tensors share, fastest first.
template <int N>
struct RowMap {
  static constexpr int max_rank = 5;

  struct Axis {
    Divisor size;
    int64_t strides[N];
  };

  struct Offsets {
    int64_t at[N];
    MK_DEVICE int64_t operator[](int tensor) const { return at[tensor]; }
  };

  int64_t rank;
  Axis axes[max_rank];

  MK_DEVICE Offsets locate(int64_t row) const {
    Offsets offsets{};
    MK_UNROLL
    for (int a = 0; a < max_rank; ++a) {
      const bool outermost = a + 1 == rank;
      const int64_t rest = outermost ? 0 : axes[a].size.divide(row);
      const int64_t coordinate = row - rest * axes[a].size.value;
      MK_UNROLL
      for (int n = 0; n < N; ++n) offsets.at[n] += coordinate * axes[a].strides[n];
      if (outermost) break;
      row = rest;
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
