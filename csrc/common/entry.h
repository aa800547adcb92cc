// The C interface of a library, which holds one kernel. Nothing here allocates or waits.
// Needs the vendor's launch<K>, prepare<K> and error_text; each returns or takes 0 for success.
#pragma once

#include <string.h>

#include <type_traits>

#include "common/types.h"

namespace mk {

template <class K>
struct Arguments {
  void* stream;
  int64_t max_grid_threads;
  typename K::Params params;
};

// More blocks than a grid can hold take several launches.
template <class K>
int launch_blocks(const typename K::Params& params, int64_t blocks, int64_t max_grid_threads,
                  void* stream) {
  const int64_t limit = max_grid_threads / K::block_threads;
  for (int64_t first = 0; first < blocks; first += limit) {
    const int64_t count = blocks - first < limit ? blocks - first : limit;
    if (const int error = launch<K>(params, first, count, stream)) return error;
  }
  return 0;
}

template <class K>
int launch_packed(const void* packed) {
  Arguments<K> a;
  memcpy(&a, packed, sizeof a);
  const int64_t blocks = a.params.grid.stripes * a.params.grid.tiles.value;
  int error = launch_blocks<K>(a.params, blocks, a.max_grid_threads, a.stream);
  using Finish = typename K::Finish;
  if constexpr (!std::is_void_v<Finish>) {
    const typename Finish::Params params{a.params.grid, a.params.sums};
    if (!error) {
      error = launch_blocks<Finish>(params, Finish::blocks(params), a.max_grid_threads, a.stream);
    }
  }
  return error;
}

}  // namespace mk

#define MK_EXPORT extern "C" __attribute__((visibility("default")))

// mk_prepare must be called once on each device before mk_launch. It reports how many blocks of
// the kernel the device runs at once.
#define MK_EXPORT_KERNEL(...)                                                             \
  namespace mk {                                                                          \
  using Exported = __VA_ARGS__;                                                           \
  MK_EXPORT int mk_prepare(void* stream, int64_t* resident_blocks) {                      \
    return prepare<Exported>(stream, resident_blocks);                                    \
  }                                                                                       \
  MK_EXPORT int mk_launch(const void* packed) { return launch_packed<Exported>(packed); } \
  MK_EXPORT const char* mk_error_text(int error) { return error_text(error); }            \
  }
