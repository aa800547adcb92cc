// Stands in for the header of this name, and enforces NVIDIA's launch limits.
#pragma once

#include "emulator/device.h"

using cudaError_t = emulator::Error;
using cudaStream_t = void*;
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

namespace emulator {
inline size_t shared_bytes_allowed = 48 * 1024;  // until the kernel opts in to more
}

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  return emulator::shuffle_xor(value, distance);
}

inline const char* cudaGetErrorString(cudaError_t error) { return emulator::describe(error); }
inline cudaError_t cudaGetDevice(int* device) { return emulator::answer(device, 0); }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return emulator::answer(value, emulator::processors);
}

template <class F>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, F*, int, size_t) {
  return emulator::answer(blocks, emulator::blocks_per_processor);
}

template <class F>
cudaError_t cudaFuncSetAttribute(F*, cudaFuncAttribute, int bytes) {
  if (bytes > MK_EMULATED_SHARED_BYTES) return emulator::too_much_shared_memory;
  emulator::shared_bytes_allowed = bytes;
  return emulator::success;
}

template <class F>
cudaError_t cudaLaunchKernel(F* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  if (grid.x > INT32_MAX) return emulator::bad_configuration;
  if (shared_bytes > emulator::shared_bytes_allowed) return emulator::too_much_shared_memory;
  return emulator::launch(kernel, grid, block, arguments, shared_bytes);
}
