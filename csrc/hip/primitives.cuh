// Generated from csrc/cuda/primitives.cuh by tools/hipify.py. Do not edit.
// What the algorithms in csrc/common need from a device.
#pragma once

#include <hip/hip_runtime.h>

#include <hip/hip_fp16.h>

#define MK_DEVICE __device__ __forceinline__

#include "hip/vendor.cuh"

namespace mk {

MK_DEVICE unsigned thread_index() { return threadIdx.x; }
MK_DEVICE void barrier() { __syncthreads(); }

MK_DEVICE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }
MK_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }  // rounds once
MK_DEVICE float max_number(float a, float b) { return fmaxf(a, b); }               // skips NaN
MK_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }
MK_DEVICE float natural_log(float x) { return logf(x); }

MK_DEVICE uint32_t pack_fp16(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  uint32_t word;
  __builtin_memcpy(&word, &pair, sizeof word);
  return word;
}

MK_DEVICE FloatPair unpack_fp16(uint32_t word) {
  return {__half2float(__ushort_as_half(uint16_t(word))),
          __half2float(__ushort_as_half(uint16_t(word >> 16)))};
}

}  // namespace mk
