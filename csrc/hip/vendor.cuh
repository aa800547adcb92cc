// The primitives that are particular to AMD. The other files here are generated from csrc/cuda.
#pragma once

#include "common/bf16_rounding.h"

// HIP's second bound counts waves on each of the four SIMDs, not blocks.
#define MK_LAUNCH_BOUNDS(threads, blocks) \
  __launch_bounds__(threads, (blocks) > 1 ? (threads) * (blocks) / (4 * mk::lanes) : 1)

namespace mk {

MK_DEVICE float shuffle_xor(float value, int distance) {
  return __shfl_xor(value, distance, lanes);
}

constexpr bool pack_bf16_takes_any_nan = false;
MK_DEVICE uint32_t pack_bf16(float low, float high) { return round_pair_to_bf16(low, high); }

// One instruction, where the two halves apart take two.
MK_DEVICE WordPair multiply_wide(uint32_t a, uint32_t b) {
  const uint64_t product = uint64_t(a) * b;
  return {uint32_t(product), uint32_t(product >> 32)};
}

// For a value that is the same in every lane. What follows from it moves to the scalar unit.
MK_DEVICE int warp_uniform(int value) {
#ifdef __HIP_DEVICE_COMPILE__
  return __builtin_amdgcn_readfirstlane(value);
#else
  return value;
#endif
}

// One instruction each. The library's versions spend several more on denormal results.
MK_DEVICE float fast_exp2(float x) {
#if defined(__HIP_DEVICE_COMPILE__) && __has_builtin(__builtin_amdgcn_exp2f)
  return __builtin_amdgcn_exp2f(x);
#else
  return exp2f(x);
#endif
}

MK_DEVICE float fast_reciprocal(float x) {
#ifdef __HIP_DEVICE_COMPILE__
  return __builtin_amdgcn_rcpf(x);
#else
  return 1 / x;
#endif
}

// Where the compiler cannot tell that an address is global, it emits a flat access. Every wait for
// a shuffle or for LDS then also waits for that access, which defeats prefetching.
template <class T>
MK_DEVICE T* in_global(T* address) {
#ifdef __HIP_DEVICE_COMPILE__
  using Global = __attribute__((address_space(1))) T*;
  return (T*)(Global) reinterpret_cast<uintptr_t>(address);
#else
  return address;
#endif
}

template <class Pack>
MK_DEVICE void store_whole(Pack* address, const Pack& pack) {
  *in_global(address) = pack;
}

MK_DEVICE void issue_loads() {}

// CDNA counts loads and stores together and in order, so a wait for a load is also one for every
// store before it.
constexpr bool loads_wait_for_stores = true;

// Unless the compiler has seen a wait on every path, it waits again at each use of a loaded value.
MK_DEVICE void await_loads() {
#if defined(__HIP_DEVICE_COMPILE__) && defined(__GFX9__)
  __builtin_amdgcn_s_waitcnt(0x0f70);  // vmcnt(0)
#endif
}

// The same value, but the compiler cannot tell.
MK_DEVICE uint32_t opaque(uint32_t word) {
#ifdef __HIP_DEVICE_COMPILE__
  asm volatile("" : "+v"(word));
#endif
  return word;
}

#ifdef __HIP__
// CUDA takes a typed kernel pointer in these two calls, and HIP only an untyped one.
template <class... Args>
hipError_t hipFuncSetAttribute(void (*kernel)(Args...), hipFuncAttribute attribute, int value) {
  return ::hipFuncSetAttribute(reinterpret_cast<const void*>(kernel), attribute, value);
}

template <class... Args>
hipError_t hipLaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** arguments,
                           size_t shared_bytes, hipStream_t stream) {
  return ::hipLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, arguments,
                           shared_bytes, stream);
}
#endif

}  // namespace mk
