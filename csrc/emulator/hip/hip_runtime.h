// Stands in for the header of this name, and enforces AMD's launch limits.
#pragma once

#include "emulator/device.h"

using hipError_t = emulator::Error;
using hipStream_t = void*;
enum hipDeviceAttribute_t { hipDeviceAttributeMultiprocessorCount };
enum hipFuncAttribute { hipFuncAttributeMaxDynamicSharedMemorySize };

inline float __shfl_xor(float value, int distance, int width) {
  return emulator::shuffle_xor(value, distance < width ? distance : 0);
}

inline const char* hipGetErrorString(hipError_t error) { return emulator::describe(error); }
inline hipError_t hipGetDevice(int* device) { return emulator::answer(device, 0); }

inline hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t, int) {
  return emulator::answer(value, emulator::processors);
}

template <class F>
hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, F*, int, size_t) {
  return emulator::answer(blocks, emulator::blocks_per_processor);
}

template <class F>
hipError_t hipFuncSetAttribute(F*, hipFuncAttribute, int bytes) {
  return bytes > MK_EMULATED_SHARED_BYTES ? emulator::too_much_shared_memory : emulator::success;
}

template <class F>
hipError_t hipLaunchKernel(F* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                           hipStream_t) {
  if (uint64_t(grid.x) * block.x > UINT32_MAX) return emulator::bad_configuration;
  return emulator::launch(kernel, grid, block, arguments, shared_bytes);
}
