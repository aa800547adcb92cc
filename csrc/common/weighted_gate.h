// y = f(a) * b * prob, where a and b are the halves of x, and each row has the router's prob.
// Backward recomputes f, and sums dprob over the row in the pass that writes dx.
//
// With N the bytes of y, forward moves 3 N and backward 5 N.
#pragma once

#include "common/activation.h"

namespace mk {

template <class T>
struct WeightedInput {
  Matrix<T> x;
  const float* probs;
  int64_t starts[2];  // the first columns of a and b
};

template <class F, class T, class S>
struct WeightedGateForward : RowKernel<S> {
  struct Params {
    Grid grid;  // of y
    WeightedInput<T> in;
    T* y;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    if (!row.exists()) return;
    const Halves<T, S, true> x(row, p.in.x[row.index], p.in.starts);
    const float prob = p.in.probs[row.index];
    await_loads();
    row.each([&](auto slot) MK_INLINE {
      const auto gate = x(0, slot).map([](float a) MK_INLINE { return F::at(a).value; });
      row.store(p.y + row.offset(), slot, gate * x(1, slot) * prob);
    });
  }
};

// dx does not depend on the sum, so one pass serves a row of any width.
template <class F, class T, class S>
struct WeightedGateBackward : RowKernel<S> {
  struct Params {
    Grid grid;  // of y
    Matrix<T> dy;
    WeightedInput<T> in;
    T* dx;
    float* dprobs;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Row<S> row = group.own_row();
    const float prob = row.exists() ? p.in.probs[row.index] : 0;
    float dprob = 0;
    row.each_tile([&](const auto& tile) MK_INLINE {
      const auto dys = tile.read(p.dy[row.index]);
      const Halves<T, typename S::Tile, true> x(tile, p.in.x[row.index], p.in.starts);
      await_loads();
      tile.each([&](auto slot) MK_INLINE {
        const auto a = x(0, slot), b = x(1, slot), dy = dys(slot).floats();
        const auto [value, slope] = at_each<F>(a);
        dprob = (dy * value * b).fold(Sum{}, dprob);
        T* dx = p.dx + 2 * row.offset();
        tile.store(dx + p.in.starts[0], slot, dy * prob * slope * b);
        tile.store(dx + p.in.starts[1], slot, dy * value * prob);
      });
    });
    dprob = group.reduce(Sum{}, dprob);
    if (row.exists() && group.member() == 0) p.dprobs[row.index] = dprob;
  }
};

}  // namespace mk
