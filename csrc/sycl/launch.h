// Runs a kernel of csrc/common on an in-order queue: torch's, or with MK_SYCL_CPU one of our own.
#pragma once

#include <string>

#include "sycl/primitives.h"

namespace mk {

template <class K>
struct Kernel {
  typename K::Params params;
  int64_t first_block;

  [[sycl::reqd_sub_group_size(lanes), sycl::reqd_work_group_size(K::block_threads)]] void
  operator()(sycl::nd_item<1> item) const {
    auto shared =
        sycl::ext::oneapi::group_local_memory_for_overwrite<typename K::Shared>(item.get_group());
    K::run(params, *shared, first_block + item.get_group(0));
  }
};

inline sycl::queue& queue_at(void* stream) {
#ifdef MK_SYCL_CPU
  // Never destroyed: at exit the runtime may be gone first.
  static auto* own = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order{});
  stream = own;
#endif
  return *static_cast<sycl::queue*>(stream);
}

inline thread_local std::string last_error;

// No exception may cross the C interface.
template <class F>
int catching(F action) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

template <class K>
int launch(const typename K::Params& params, int64_t first_block, int64_t blocks, void* stream) {
  return catching([&] {
    sycl::queue& queue = queue_at(stream);
    queue.parallel_for(sycl::nd_range<1>(blocks * K::block_threads, K::block_threads),
                       Kernel<K>{params, first_block});
#ifdef MK_SYCL_CPU
    queue.wait_and_throw();  // torch takes CPU tensors to be ready on return
#endif
  });
}

template <class K>
int prepare(void* stream, int64_t* resident_blocks) {
  return catching([&] {
    // SYCL has no portable occupancy query. A compute unit of an Intel GPU is a vector engine,
    // which runs eight sub-groups at once.
    const int64_t units =
        queue_at(stream).get_device().get_info<sycl::info::device::max_compute_units>();
    *resident_blocks = (units * 8 * lanes + K::block_threads - 1) / K::block_threads;
  });
}

inline const char* error_text(int) { return last_error.c_str(); }

}  // namespace mk

#include "common/entry.h"
