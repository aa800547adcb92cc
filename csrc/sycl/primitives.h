// What the algorithms in csrc/common need from a device. A sub-group stands for a warp.
#pragma once

#include <sycl/sycl.hpp>

#define MK_DEVICE inline __attribute__((always_inline))

#include "common/bf16_rounding.h"

namespace mk {

#if __LIBSYCL_MAJOR_VERSION >= 8
MK_DEVICE sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
#else
MK_DEVICE sycl::nd_item<1> item() { return sycl::ext::oneapi::experimental::this_nd_item<1>(); }
#endif

MK_DEVICE unsigned thread_index() { return unsigned(item().get_local_id(0)); }
MK_DEVICE void barrier() { sycl::group_barrier(item().get_group()); }

MK_DEVICE float shuffle_xor(float value, int distance) {
  return sycl::permute_group_by_xor(item().get_sub_group(), value, distance);
}

MK_DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return sycl::mul_hi(a, b); }
MK_DEVICE WordPair multiply_wide(uint32_t a, uint32_t b) { return {a * b, sycl::mul_hi(a, b)}; }
MK_DEVICE float multiply_add(float a, float b, float c) { return sycl::fma(a, b, c); }
MK_DEVICE float max_number(float a, float b) { return sycl::fmax(a, b); }  // skips NaN
MK_DEVICE float fast_rsqrt(float x) { return sycl::rsqrt(x); }
MK_DEVICE float natural_log(float x) { return sycl::log(x); }

// The native functions leave infinite arguments undefined, and hidden keys depend on those.
MK_DEVICE float fast_exp2(float x) { return sycl::exp2(x); }
MK_DEVICE float fast_reciprocal(float x) { return 1 / x; }

template <class T>
MK_DEVICE T* in_global(T* address) {
  return address;
}

template <class Pack>
MK_DEVICE void store_whole(Pack* address, const Pack& pack) {
  *address = pack;
}

MK_DEVICE int warp_uniform(int value) { return value; }
MK_DEVICE void issue_loads() {}
MK_DEVICE void await_loads() {}
constexpr bool loads_wait_for_stores = false;

// SPIR-V has no portable way to hide a value from the compiler.
MK_DEVICE uint32_t opaque(uint32_t word) { return word; }

constexpr bool pack_bf16_takes_any_nan = false;
MK_DEVICE uint32_t pack_bf16(float low, float high) { return round_pair_to_bf16(low, high); }

MK_DEVICE uint32_t pack_fp16(float low, float high) {
  return sycl::bit_cast<uint16_t>(sycl::half(low)) |
         uint32_t(sycl::bit_cast<uint16_t>(sycl::half(high))) << 16;
}

MK_DEVICE FloatPair unpack_fp16(uint32_t word) {
  return {sycl::bit_cast<sycl::half>(uint16_t(word)),
          sycl::bit_cast<sycl::half>(uint16_t(word >> 16))};
}

}  // namespace mk
