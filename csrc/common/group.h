// The threads that share a row: which rows they get, and the one reduction that every op uses.
#pragma once

#include "common/indexing.h"
#include "common/row.h"

namespace mk {

// A launch has stripes * tiles blocks. Stripes divide the rows, and tiles the columns.
struct Grid {
  int64_t rows, cols, stripes;
  Divisor tiles;
};

template <class S>
class Group {
  static constexpr int warps = S::threads / lanes;
  static constexpr int max_values = 2;

 public:
  // Reductions alternate between two buffers, so that one barrier each is enough.
  struct Shared {
    float partials[2][max_values][S::block_threads / lanes];
  };

  MK_DEVICE Group(const Grid& grid, Shared& shared, int64_t block)
      : grid_(grid),
        shared_(shared),
        stripe_(S::tier == tiled ? grid.tiles.divide(uint32_t(block)) : block) {
    first_ = member() * S::width;
    if constexpr (S::tier == tiled) first_ += (block - stripe_ * grid.tiles.value) * S::tile_cols;
  }

  MK_DEVICE static int id() {
    const int id = S::groups == 1 ? 0 : thread_index() / S::threads;
    return S::groups > 1 && warps > 0 ? warp_uniform(id) : id;
  }
  MK_DEVICE static int member() { return thread_index() % S::threads; }
  MK_DEVICE int64_t stripe() const { return stripe_; }

  // For kernels that give each group one row.
  MK_DEVICE int64_t own_index() const { return stripe_ * S::groups + id(); }
  MK_DEVICE Row<S> own_row() const { return row(own_index()); }

  MK_DEVICE Row<S> row(int64_t index) const { return row(index, index < grid_.rows); }

  MK_DEVICE Row<S> row(int64_t index, bool exists) const {
    using Index = typename S::Index;
    const int shift = S::ragged && exists ? int(uint64_t(index * grid_.cols) % S::width) : 0;
    return {index, exists ? Index(grid_.cols) : 0, first_ - shift};
  }

  // For persistent kernels: the columns that this thread keeps from row to row.
  MK_DEVICE Row<S> columns() const { return row(stripe_, true); }

  // For persistent kernels: calls work(row, fetch(row)) on the rows that are `stripe` modulo
  // `stripes`. With ragged rows `stripes` is a multiple of the width, so a thread keeps its
  // columns.
  template <class Fetch, class Work>
  MK_DEVICE void each_row(Fetch fetch, Work work) const {
    const int64_t own = id() * grid_.stripes;
    const int64_t step = S::groups * grid_.stripes;
    if constexpr (S::prefetch) {
      auto next = fetch(row(stripe_ + own));
      for (int64_t base = stripe_; base < grid_.rows; base += step) {
        const auto current = next;
        await_loads();  // now, or the wait would take in the next row too
        next = fetch(row(base + own + step));
        work(row(base + own), current);
      }
    } else {
      for (int64_t base = stripe_; base < grid_.rows; base += step) {
        const auto current = fetch(row(base + own));
        await_loads();
        work(row(base + own), current);
      }
    }
  }

  // Every member gets the same bits. The whole block must call it, even groups with no row.
  template <class Op, int N>
  MK_DEVICE Floats<N> reduce(Op op, Floats<N> values) {
    static_assert(N <= max_values);
    values = butterfly<(warps > 0 ? lanes : S::threads)>(op, values);
    if constexpr (warps > 1) {
      auto& partials = shared_.partials[buffer_];
      buffer_ ^= 1;
      const int lane = thread_index() % lanes;
      if (lane == 0) {
        MK_UNROLL
        for (int n = 0; n < N; ++n) partials[n][thread_index() / lanes] = values[n];
      }
      barrier();
      // A few partials are quicker to read than to shuffle.
      constexpr int readers = warps <= 4 ? 1 : warps <= 8 ? 8 : 16;
      values = Floats<N>::from([&](int n) MK_INLINE {
        float total = Op::identity;
        MK_UNROLL
        for (int base = 0; base < warps; base += readers) {
          const int warp = base + lane % readers;
          if (warp < warps) total = op(total, partials[n][id() * warps + warp]);
        }
        return total;
      });
      values = butterfly<readers>(op, values);
    }
    return values;
  }

  template <class Op>
  MK_DEVICE float reduce(Op op, float value) {
    return reduce(op, Floats<1>{value})[0];
  }

  // Reduces values(slot) over a whole row.
  template <class Op, class F>
  MK_DEVICE float reduce(Op op, const Row<S>& row, const F& values) {
    float total = Op::identity;
    row.each([&](auto slot) MK_INLINE { total = values(slot).fold(op, total); });
    return reduce(op, total);
  }

 private:
  template <int Span, class Op, int N>
  MK_DEVICE static Floats<N> butterfly(Op op, Floats<N> values) {
    static_assert(Span <= lanes);
    MK_UNROLL
    for (int distance = Span / 2; distance > 0; distance /= 2) {
      values = values.map([&](float own) MK_INLINE { return op(own, shuffle_xor(own, distance)); });
    }
    return values;
  }

  const Grid& grid_;
  Shared& shared_;
  int64_t stripe_;
  typename S::Index first_;
  int buffer_ = 0;
};

// What a kernel inherits. It adds `Params`, which starts with a Grid, and `run`.
template <class S>
struct RowKernel {
  static constexpr int block_threads = S::block_threads;
  static constexpr int min_blocks = S::min_blocks;
  using Shared = typename Group<S>::Shared;
  using Finish = void;  // a kernel to run afterwards
};

}  // namespace mk
