// Generated from csrc/cuda/launch.cuh by tools/hipify.py. Do not edit.
// Runs a kernel of csrc/common on the current device.
#pragma once

#include "hip/primitives.cuh"

namespace mk {

// Dynamic, because static shared memory ends at 48 KiB.
extern __shared__ uint4 shared_memory[];

template <class K>
__global__ void MK_LAUNCH_BOUNDS(K::block_threads, K::min_blocks)
    kernel(const typename K::Params params, const int64_t first_block) {
  K::run(params, *reinterpret_cast<typename K::Shared*>(shared_memory), first_block + blockIdx.x);
}

template <class K>
int launch(typename K::Params params, int64_t first_block, int64_t blocks, void* stream) {
  void* arguments[] = {&params, &first_block};
  return hipLaunchKernel(&kernel<K>, dim3(unsigned(blocks)), dim3(K::block_threads), arguments,
                          sizeof(typename K::Shared), static_cast<hipStream_t>(stream));
}

template <class K>
int prepare(void*, int64_t* resident_blocks) {
  constexpr int bytes = sizeof(typename K::Shared);
  int device = 0, processors = 0, each = 0;
  int error = hipGetDevice(&device);
  if (!error) error = hipDeviceGetAttribute(&processors, hipDeviceAttributeMultiprocessorCount, device);
  if (!error && bytes > 48 * 1024) {
    error = hipFuncSetAttribute(&kernel<K>, hipFuncAttributeMaxDynamicSharedMemorySize, bytes);
  }
  if (!error) {
    error =
        hipOccupancyMaxActiveBlocksPerMultiprocessor(&each, &kernel<K>, K::block_threads, bytes);
  }
  *resident_blocks = int64_t(processors) * (each > 0 ? each : 1);
  return error;
}

inline const char* error_text(int error) { return hipGetErrorString(hipError_t(error)); }

}  // namespace mk

#include "common/entry.h"
