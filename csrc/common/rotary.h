// With a and b the halves of the rotated part of a head: y = (a cos - b sin, b cos + a sin).
// The rest of the head is copied. Backward applies the transpose to dy.
//
// With N the bytes of x, each direction moves 2 N; cos and sin are shared by heads and stay cached.
#pragma once

#include "common/group.h"

namespace mk {

template <class T, class A, class S, bool Transposed>
struct Rotary : RowKernel<S> {
  enum Operand { x_offset, cos_offset, sin_offset, operands };

  struct Params {
    Grid grid;  // cols is half of the rotated part
    RowMap<operands> map;
    const T* x;
    const A* cos;
    const A* sin;
    T* y;
    int64_t head_cols;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    if (!row.exists()) return;
    const auto at = p.map.locate(uint32_t(row.index));
    const T* x = p.x + at[x_offset];
    const A *cos = p.cos + at[cos_offset], *sin = p.sin + at[sin_offset];
    T* y = p.y + row.index * p.head_cols;
    const int64_t half = row.cols;

    row.each([&](auto slot) MK_INLINE {
      const auto get = [&](const auto* data) MK_INLINE { return row.load(data, slot).floats(); };
      const auto a = get(x), b = get(x + half);
      const auto cos_a = get(cos), cos_b = get(cos + half);
      const auto sin_a = get(sin), sin_b = get(sin + half);
      row.store(y, slot, Transposed ? a * cos_a + b * sin_b : a * cos_a - b * sin_a);
      row.store(y + half, slot, Transposed ? b * cos_b - a * sin_a : b * cos_b + a * sin_b);
    });

    const Row<S> rest = row.up_to(p.head_cols - 2 * half);
    rest.each([&](auto slot)
                  MK_INLINE { rest.store(y + 2 * half, slot, rest.load(x + 2 * half, slot)); });
  }
};

}  // namespace mk
