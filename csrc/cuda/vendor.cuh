// The primitives that are particular to NVIDIA. AMD's are in hip/vendor.cuh.
#pragma once

#include <cuda_bf16.h>

#include "common/types.h"

#define MK_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)

namespace mk {

MK_DEVICE float shuffle_xor(float value, int distance) {
  return __shfl_xor_sync(0xffffffffu, value, distance);
}

// nvcc merges the two into one instruction, and does worse with a 64-bit product.
MK_DEVICE WordPair multiply_wide(uint32_t a, uint32_t b) { return {a * b, __umulhi(a, b)}; }

MK_DEVICE int warp_uniform(int value) { return value; }

constexpr bool pack_bf16_takes_any_nan = true;

MK_DEVICE uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// One instruction each. The library's versions spend several more on denormal results.
MK_DEVICE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

MK_DEVICE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

template <class T>
MK_DEVICE T* in_global(T* address) {
  return address;
}

// Left to itself, nvcc splits some of these stores into four.
template <class Pack>
MK_DEVICE void store_whole(Pack* address, const Pack& pack) {
#ifdef __CUDA_ARCH__
  const uint32_t* w = pack.words;
  if constexpr (Pack::size == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(w[0]), "r"(w[1])
                 : "memory");
  } else {
    MK_UNROLL
    for (int i = 0; i < Pack::size; i += 4) {
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address->words + i), "r"(w[i]),
                   "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3])
                   : "memory");
    }
  }
#else
  *address = pack;
#endif
}

// Short of registers, nvcc moves each load down to its use, and the row then waits for memory once
// for each vector. It moves none past this. The whole warp must call it.
MK_DEVICE void issue_loads() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
}

constexpr bool loads_wait_for_stores = false;
MK_DEVICE void await_loads() {}

// The same value, but the compiler cannot tell.
MK_DEVICE uint32_t opaque(uint32_t word) {
  asm volatile("" : "+r"(word));
  return word;
}

#ifdef __CUDACC__
// The typed overload of early CUDA 12 cannot take a function pointer.
template <class... Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return ::cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, arguments,
                            shared_bytes, stream);
}
#endif

}  // namespace mk
