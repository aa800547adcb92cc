// The keywords, intrinsics and runtime calls that CUDA and HIP have in common.
#pragma once

#include "emulator/libm.h"
#include "emulator/scheduler.h"

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline void __syncthreads() { emulator::wait_at(emulator::Wait::barrier); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint32_t(uint64_t(a) * b >> 32); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace emulator {

// A small device, so that persistent kernels loop over several rows even in small tests.
constexpr int processors = 3;
constexpr int blocks_per_processor = 2;

template <class A, class B>
Error launch(void (*kernel)(A, B), dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  return run_grid(grid.x, block.x, shared_bytes,
                  [&] { kernel(*static_cast<A*>(arguments[0]), *static_cast<B*>(arguments[1])); });
}

inline Error answer(int* where, int value) {
  *where = value;
  return success;
}

}  // namespace emulator
