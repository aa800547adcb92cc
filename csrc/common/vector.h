// The two forms of a thread's vector: a Pack as it lies in memory, and Floats to compute on.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace mk {

template <int N>
struct Floats {
  float at[N];

  MK_DEVICE float& operator[](int j) { return at[j]; }
  MK_DEVICE float operator[](int j) const { return at[j]; }

  template <class F>
  MK_DEVICE static Floats from(F element) {
    Floats result;
    MK_UNROLL
    for (int j = 0; j < N; ++j) result[j] = element(j);
    return result;
  }

  MK_DEVICE static Floats all(float value) {
    return from([&](int) MK_INLINE { return value; });
  }

  template <class F>
  MK_DEVICE Floats map(F function) const {
    return from([&](int j) MK_INLINE { return function(at[j]); });
  }

  template <class Op>
  MK_DEVICE float fold(Op op, float result) const {
    MK_UNROLL
    for (int j = 0; j < N; ++j) result = op(result, at[j]);
    return result;
  }
};

#define MK_ELEMENTWISE(op)                                                  \
  template <int N>                                                          \
  MK_DEVICE Floats<N> operator op(const Floats<N>& a, const Floats<N>& b) { \
    return Floats<N>::from([&](int j) MK_INLINE { return a[j] op b[j]; });  \
  }                                                                         \
  template <int N>                                                          \
  MK_DEVICE Floats<N> operator op(const Floats<N>& a, float b) {            \
    return Floats<N>::from([&](int j) MK_INLINE { return a[j] op b; });     \
  }
MK_ELEMENTWISE(+)
MK_ELEMENTWISE(-)
MK_ELEMENTWISE(*)
#undef MK_ELEMENTWISE

struct Sum {
  static constexpr float identity = 0;
  MK_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  static constexpr float identity = -infinity;
  MK_DEVICE float operator()(float a, float b) const { return max_number(a, b); }
};

template <class To, class From>
MK_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Replaces each NaN with `not_a_number`. One comparison tests two values, and the rest is skipped.
template <int N>
MK_DEVICE Floats<N> plain_nans(const Floats<N>& values) {
  bool any = false;
  MK_UNROLL
  for (int j = 0; j < N; j += 2) any |= __builtin_isunordered(values[j], values[j + 1]);
  if (__builtin_expect(!any, true)) return values;
  const float plain =
      bit_cast<float>(opaque(bit_cast<uint32_t>(not_a_number)));  // keeps the branch
  return values.map([&](float value) MK_INLINE { return value != value ? plain : value; });
}

// Whole words, so that 16-bit elements stay two to a register until they are used.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr int per_word = 4 / sizeof(T);
  static constexpr int bits_each = 8 * sizeof(T);
  static constexpr int size = N / per_word;
  using Bits = std::conditional_t<per_word == 1, uint32_t,
                                  std::conditional_t<per_word == 2, uint16_t, uint8_t>>;

  uint32_t words[size];

  MK_DEVICE Bits bits(int j) const { return Bits(words[j / per_word] >> j % per_word * bits_each); }

  // Element j must still be zero.
  MK_DEVICE void insert(int j, Bits value) {
    words[j / per_word] |= uint32_t(value) << j % per_word * bits_each;
  }

  MK_DEVICE Floats<N> floats() const {
    Floats<N> result;
    MK_UNROLL
    for (int w = 0; w < size; ++w) {
      if constexpr (std::is_same_v<T, fp32>) {
        result[w] = bit_cast<float>(words[w]);
      } else if constexpr (std::is_same_v<T, bf16>) {
        result[2 * w] = bit_cast<float>(words[w] << 16);
        result[2 * w + 1] = bit_cast<float>(words[w] & 0xffff0000u);
      } else {
        const FloatPair pair = unpack_fp16(words[w]);
        result[2 * w] = pair.low;
        result[2 * w + 1] = pair.high;
      }
    }
    return result;
  }

  // Unpacks once more. Otherwise the compiler keeps the floats from last time, in twice the
  // registers, with all that it derived from them.
  MK_DEVICE Floats<N> floats_again() const {
    Pack same;
    MK_UNROLL
    for (int w = 0; w < size; ++w) same.words[w] = opaque(words[w]);
    return same.floats();
  }

  MK_DEVICE static Pack round(Floats<N> values) {
    if constexpr (std::is_same_v<T, bf16> && !pack_bf16_takes_any_nan) values = plain_nans(values);
    Pack result;
    MK_UNROLL
    for (int w = 0; w < size; ++w) {
      if constexpr (std::is_same_v<T, fp32>) {
        result.words[w] = bit_cast<uint32_t>(values[w]);
      } else if constexpr (std::is_same_v<T, bf16>) {
        result.words[w] = pack_bf16(values[2 * w], values[2 * w + 1]);
      } else {
        result.words[w] = pack_fp16(values[2 * w], values[2 * w + 1]);
      }
    }
    return result;
  }
};

template <class T>
MK_DEVICE float load_element(const T* address) {
  Pack<T, 2> pack{};
  pack.insert(0, *reinterpret_cast<const typename Pack<T, 2>::Bits*>(address));
  return pack.floats()[0];
}

template <class T>
MK_DEVICE void store_element(T* address, float value) {
  *reinterpret_cast<typename Pack<T, 2>::Bits*>(address) = Pack<T, 2>::round({value, 0}).bits(0);
}

}  // namespace mk
