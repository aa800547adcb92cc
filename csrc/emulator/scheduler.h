// Runs a grid on the CPU: blocks one after another, a fiber for each thread.
//
// Each warp runs alone up to its next barrier, and the order of the warps alternates between
// blocks and between launches. A missing barrier therefore changes the result, as it could on a
// GPU.
#pragma once

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "emulator/fiber.h"

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx;

namespace mk {
uint4 shared_memory[MK_EMULATED_SHARED_BYTES / sizeof(uint4)];
}

namespace emulator {

enum Error { success, bad_configuration, too_much_shared_memory, divergence, no_memory };

inline const char* describe(Error error) {
  const char* texts[] = {"no error", "the grid or block is beyond the device's limits",
                         "more shared memory than the kernel may have",
                         "threads diverged at a shuffle or barrier",
                         "no memory for the emulated threads' stacks"};
  return texts[error];
}

constexpr int lanes = MK_LANES;
constexpr int max_threads = 1024;
// Not a multiple of the page size, or the tops of all stacks would share a few cache sets.
constexpr size_t stack_bytes = 256 * 1024 + 320;

// Exported so that all emulated libraries of a process share one set of stacks.
struct __attribute__((visibility("default"))) Stacks {
  static inline pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static inline char* memory = nullptr;
};

enum class Wait { shuffle, barrier, exit };

struct Thread {
  Fiber fiber;
  Wait waits_at;
  int shuffles;
  float offered[2];  // a lane may offer its next value before its partner has read this one
};

inline Fiber scheduler;
inline Thread threads[max_threads];
inline void (*body)(const void*);
inline const void* body_argument;
inline unsigned launches;

inline void wait_at(Wait point) {
  Thread& self = threads[threadIdx.x];
  self.waits_at = point;
  self.fiber.switch_to(scheduler, point == Wait::exit);
}

inline float shuffle_xor(float value, int distance) {
  const unsigned self = threadIdx.x, turn = threads[self].shuffles++ % 2;
  threads[self].offered[turn] = value;
  wait_at(Wait::shuffle);
  return distance < lanes ? threads[self ^ distance].offered[turn] : value;
}

inline void thread_main() {
  Fiber::arrive();
  body(body_argument);
  wait_at(Wait::exit);
}

// Up to the warp's next barrier or its end. False if its lanes disagree on where they are.
inline bool run_warp(int warp) {
  Thread* const own = threads + warp * lanes;
  do {
    for (int lane = 0; lane < lanes; ++lane) {
      threadIdx.x = warp * lanes + lane;
      scheduler.switch_to(own[lane].fiber);
      if (own[lane].waits_at != own[0].waits_at) return false;
    }
  } while (own[0].waits_at == Wait::shuffle);
  return true;
}

inline Error run_block(int block_threads, bool reversed) {
  for (int t = 0; t < block_threads; ++t) {
    threads[t].fiber.reset(Stacks::memory + t * stack_bytes, stack_bytes, thread_main);
    threads[t].shuffles = 0;
  }
  const int warps = block_threads / lanes;
  do {
    for (int w = 0; w < warps; ++w) {
      if (!run_warp(reversed ? warps - 1 - w : w)) return divergence;
    }
    for (int w = 1; w < warps; ++w) {
      if (threads[w * lanes].waits_at != threads[0].waits_at) return divergence;
    }
  } while (threads[0].waits_at == Wait::barrier);
  return success;
}

inline Error run_blocks(unsigned blocks, int block_threads, size_t shared_bytes) {
  if (!Stacks::memory) {
    void* memory = mmap(nullptr, max_threads * stack_bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return no_memory;
    Stacks::memory = static_cast<char*>(memory);
  }
#ifdef MK_ASAN
  __asan_poison_memory_region(mk::shared_memory, sizeof mk::shared_memory);
  __asan_unpoison_memory_region(mk::shared_memory, shared_bytes);
#endif
  ++launches;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(mk::shared_memory, 0xff, shared_bytes);  // NaN, to expose reads before writes
    if (const Error error = run_block(block_threads, (blockIdx.x + launches) % 2)) return error;
  }
  return success;
}

template <class F>
Error run_grid(unsigned blocks, unsigned block_threads, size_t shared_bytes, const F& thread) {
  if (blocks == 0 || block_threads > max_threads || block_threads % lanes) return bad_configuration;
  if (shared_bytes > sizeof mk::shared_memory) return too_much_shared_memory;
  pthread_mutex_lock(&Stacks::lock);
  body = [](const void* function) { (*static_cast<const F*>(function))(); };
  body_argument = &thread;
  const Error error = run_blocks(blocks, block_threads, shared_bytes);
  pthread_mutex_unlock(&Stacks::lock);
  return error;
}

}  // namespace emulator
