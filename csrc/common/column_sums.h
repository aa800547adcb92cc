// Parameter gradients, summed over rows in the pass that writes the input gradient.
//
// A persistent block sums its own rows and leaves one row of partials; a second, small kernel adds
// those in a fixed order. There are no atomics, so the bits repeat.
#pragma once

#include "common/group.h"

namespace mk {

template <class T, int Count>
struct SumTargets {
  float* partials;   // [Count, stripes, cols]
  T* totals[Count];  // each [cols], or null if it is not wanted
};

template <class S, int Count>
class ColumnSums {
  using Values = typename Row<S>::Values;
  using Slot = typename Row<S>::Slot;

  static constexpr int vectors = Count * S::vectors;
  // Groups meet in shared memory at the end, so then every vector needs a place there.
  static constexpr int shared_vectors = S::groups > 1 ? vectors : S::shared_sums;
  static_assert(S::tier != streamed || S::groups == 1,
                "streamed sums live in the block's partials");

 public:
  // Four floats at a time, with threads side by side: no bank conflicts.
  struct Shared {
    Pack<float, 4> quads[shared_vectors ? shared_vectors * S::width / 4 : 1]
                        [shared_vectors ? S::block_threads : 1];
  };

  MK_DEVICE ColumnSums(const Grid& grid, const Group<S>& group, Shared& shared, float* partials)
      : columns_(group.columns()),
        shared_(shared),
        partials_(partials + group.stripe() * grid.cols),
        partials_stride_(grid.stripes * grid.cols) {
    each([&](int sum, Slot slot) MK_INLINE { set(sum, slot, Values::all(0)); });
  }

  MK_DEVICE void add(int sum, Slot slot, const Values& values) {
    set(sum, slot, get(sum, slot) + values);
  }

  MK_DEVICE void scale(int sum, Slot slot, const Values& factors) {
    set(sum, slot, get(sum, slot) * factors);
  }

  // The whole block must call it, once, after its last row.
  MK_DEVICE void publish() {
    if constexpr (S::groups > 1) {
      each([&](int sum, Slot slot) MK_INLINE { set_shared(sum, slot, get(sum, slot)); });
      barrier();
      if (Group<S>::id() != 0) return;
    }
    if constexpr (S::tier != streamed) {
      each([&](int sum, Slot slot) MK_INLINE {
        Values total = get(sum, slot);
        for (int other = 1; other < S::groups; ++other)
          total = total + get_shared(sum, slot, other);
        columns_.store(partials_ + sum * partials_stride_, slot, total);
      });
    }
  }

 private:
  template <class F>
  MK_DEVICE void each(F visit) const {
    MK_UNROLL
    for (int sum = 0; sum < Count; ++sum) {
      columns_.each([&](Slot slot) MK_INLINE { visit(sum, slot); });
    }
  }

  MK_DEVICE static int number(int sum, Slot slot) { return sum * S::vectors + slot.i; }

  MK_DEVICE Values get(int sum, Slot slot) const {
    if constexpr (S::tier == streamed) {
      return columns_.load(partials_ + sum * partials_stride_, slot).floats();
    }
    return number(sum, slot) < S::shared_sums ? get_shared(sum, slot, 0)
                                              : registers_[number(sum, slot)];
  }

  MK_DEVICE void set(int sum, Slot slot, const Values& values) {
    if constexpr (S::tier == streamed) {
      columns_.store(partials_ + sum * partials_stride_, slot, values);
    } else if (number(sum, slot) < S::shared_sums) {
      set_shared(sum, slot, values);
    } else {
      registers_[number(sum, slot)] = values;
    }
  }

  MK_DEVICE Pack<float, 4>& quad(int sum, Slot slot, int q, int groups_on) const {
    return shared_
        .quads[number(sum, slot) * (S::width / 4) + q][thread_index() + groups_on * S::threads];
  }

  MK_DEVICE Values get_shared(int sum, Slot slot, int groups_on) const {
    Values values;
    MK_UNROLL
    for (int q = 0; q < S::width / 4; ++q) {
      const Pack<float, 4> four = quad(sum, slot, q, groups_on);
      MK_UNROLL
      for (int j = 0; j < 4; ++j) values[4 * q + j] = four.floats()[j];
    }
    return values;
  }

  MK_DEVICE void set_shared(int sum, Slot slot, const Values& values) {
    MK_UNROLL
    for (int q = 0; q < S::width / 4; ++q) {
      const auto four = Floats<4>::from([&](int j) MK_INLINE { return values[4 * q + j]; });
      quad(sum, slot, q, 0) = Pack<float, 4>::round(four);
    }
  }

  Row<S> columns_;
  Shared& shared_;
  float* partials_;
  int64_t partials_stride_;
  Values registers_[vectors] = {};
};

template <class T, int Count>
struct AddPartials {
  static constexpr int block_cols = 16;
  static constexpr int block_rows = 32;
  static constexpr int block_threads = block_cols * block_rows;
  static constexpr int min_blocks = 1;
  using Finish = void;

  struct Params {
    Grid grid;
    SumTargets<T, Count> sums;
  };

  struct Shared {
    float totals[Count][block_rows][block_cols];
  };

  // Zero if no total is wanted.
  static int64_t blocks(const Params& p) {
    for (const T* total : p.sums.totals) {
      if (total) return (p.grid.cols + block_cols - 1) / block_cols;
    }
    return 0;
  }

  MK_DEVICE static void run(const Params& p, Shared& shared, int64_t block) {
    const int x = thread_index() % block_cols, y = thread_index() / block_cols;
    const int64_t col = block * block_cols + x;
    auto totals = Floats<Count>::all(0);
    for (int64_t stripe = y; stripe < p.grid.stripes && col < p.grid.cols; stripe += block_rows) {
      MK_UNROLL
      for (int sum = 0; sum < Count; ++sum) {
        totals[sum] += p.sums.partials[(sum * p.grid.stripes + stripe) * p.grid.cols + col];
      }
    }
    MK_UNROLL
    for (int sum = 0; sum < Count; ++sum) shared.totals[sum][y][x] = totals[sum];
    barrier();
    MK_UNROLL
    for (int sum = 0; sum < Count; ++sum) {
      if (y != sum || col >= p.grid.cols || !p.sums.totals[sum]) continue;
      float total = 0;
      for (int part = 0; part < block_rows; ++part) total += shared.totals[sum][part][x];
      store_element(p.sums.totals[sum] + col, total);
    }
  }
};

// What a kernel with column sums inherits. Its Params has a member `sums`.
template <class S, class T, int Count>
struct SummingKernel : RowKernel<S> {
  using Sums = ColumnSums<S, Count>;
  using Targets = SumTargets<T, Count>;
  using Finish = AddPartials<T, Count>;

  struct Both {
    typename Sums::Shared sums;
    typename Group<S>::Shared group;
  };

  // A group within one warp reduces by shuffles alone. The sums are often exactly half of AMD's
  // LDS, where a few bytes more would leave room for only one block.
  union OnlySums {
    typename Sums::Shared sums;
    typename Group<S>::Shared group;
  };

  using Shared = std::conditional_t<(S::threads > lanes), Both, OnlySums>;
};

}  // namespace mk
