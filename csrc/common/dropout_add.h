// total = residual + dropout(x + bias), alone or as the Source and Sink of a norm.
// dresidual = dtotal, dx = dropout(dtotal), and dbias = sum of dx over the rows.
//
// With N the bytes of x, forward moves 3 N and backward 2 N. Fused with a norm they move 4 N and
// 5 N, where separate kernels and the add between their gradients would move 5 N and 8 N.
#pragma once

#include "common/dropout.h"
#include "common/norm.h"

namespace mk {

template <class X, class P, class Total>
struct DropoutAddSource {
  Matrix<X> x;
  const P* bias;
  Matrix<Total> residual;
  Total* total;
  Dropout::Params dropout;

  // Writes the total and yields it as rounded, so that fusing a norm does not change its result.
  template <class S>
  MK_DEVICE auto values(const Row<S>& row) const {
    const auto branch = row.read(x[row.index]);
    const auto trunk = row.read(residual[row.index]);
    const auto biases = row.read_parameter(bias);
    const Dropout drop(dropout);
    await_loads();
    const auto totals = row.hold_each([row, branch, trunk, biases, drop](auto slot) MK_INLINE {
      const auto biased = branch(slot).floats() + biases(slot).floats();
      const auto sum = trunk(slot).floats() + drop(biased, row.offset() + slot.col);
      return Pack<Total, S::width>::round(sum);
    });
    row.each([&](auto slot) MK_INLINE { row.store(total + row.offset(), slot, totals(slot)); });
    return [totals](auto slot) MK_INLINE { return totals(slot).floats(); };
  }
};

template <class X, class Total>
struct DropoutAddSink {
  static constexpr int sums = 1;

  Matrix<Total> dtotal;  // from uses of the total other than the norm; null if there are none
  Total* dresidual;      // null if the caller has it already
  X* dx;                 // likewise
  Dropout::Params dropout;

  template <class S>
  MK_DEVICE auto open(const Row<S>& row) const {
    const auto others = row.read_if(dtotal.data, dtotal[row.index]);
    const Dropout drop(dropout);
    return [this, row, others, drop](auto slot, const auto& from_norm, auto& sums) MK_INLINE {
      const auto gradient = others(slot).floats() + from_norm;
      const auto dropped = drop(gradient, row.offset() + slot.col);
      if (dresidual) row.store(dresidual + row.offset(), slot, gradient);
      if (dx) row.store(dx + row.offset(), slot, dropped);
      sums.add(0, slot, dropped);
    };
  }
};

template <class X, class P, class Total, class S>
struct DropoutAddForward : RowKernel<S> {
  struct Params {
    Grid grid;
    DropoutAddSource<X, P, Total> source;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    p.source.values(Group<S>(p.grid, shared, block).own_row());
  }
};

template <class X, class P, class Total, class S>
struct DropoutAddBackward : SummingKernel<S, P, 1> {
  using Base = SummingKernel<S, P, 1>;

  struct Params {
    Grid grid;
    typename Base::Targets sums;
    DropoutAddSink<X, Total> sink;
  };

  MK_DEVICE static void run(const Params& p, typename Base::Shared& shared, int64_t block) {
    const Group<S> group(p.grid, shared.group, block);
    typename Base::Sums sums(p.grid, group, shared.sums, p.sums.partials);
    group.each_row(
        [&](const Row<S>& row) MK_INLINE { return p.sink.open(row); },
        [&](const Row<S>& row, const auto& emit) MK_INLINE {
          row.each([&](auto slot) MK_INLINE { emit(slot, Row<S>::Values::all(0), sums); });
        });
    sums.publish();
  }
};

}  // namespace mk
