// With a and b the halves of the rotated part of a head: y = (a cos - b sin, b cos + a sin).
// The rest of the head is copied. Backward applies the transpose to dy.
//
// With N the bytes of x, each direction moves 2 N; cos and sin are shared by heads and stay cached.
#pragma once

#include "common/group.h"

namespace mk {

template <class T, class A>
struct Head {
  const T* x;
  const A* cos;
  const A* sin;
  T* y;

  // The row is half of the rotated part.
  template <bool Transposed, class S>
  MK_DEVICE void rotate(const Row<S>& row, int64_t head_cols) const {
    const int64_t half = row.cols;
    row.each([&](auto slot) MK_INLINE {
      const Pack<T, S::width> halves[] = {row.load(x, slot), row.load(x + half, slot)};
      const Pack<A, S::width> cosines[] = {row.load(cos, slot), row.load(cos + half, slot)};
      const Pack<A, S::width> sines[] = {row.load(sin, slot), row.load(sin + half, slot)};
      await_loads();  // and `floats_again` keeps the unpacking below it
      const auto a = halves[0].floats_again(), b = halves[1].floats_again();
      const auto cos_a = cosines[0].floats_again(), cos_b = cosines[1].floats_again();
      const auto sin_a = sines[0].floats_again(), sin_b = sines[1].floats_again();
      row.store(y, slot, Transposed ? a * cos_a + b * sin_b : a * cos_a - b * sin_a);
      row.store(y + half, slot, Transposed ? b * cos_b - a * sin_a : b * cos_b + a * sin_b);
    });

    const Row<S> rest = row.up_to(head_cols - 2 * half);
    rest.each([&](auto slot)
                  MK_INLINE { rest.store(y + 2 * half, slot, rest.load(x + 2 * half, slot)); });
  }
};

// All the heads of one tensor.
template <class T, class A>
struct Heads {
  enum Operand { x_offset, cos_offset, sin_offset, operands };

  RowMap<operands> map;
  const T* x;
  const A* cos;
  const A* sin;
  T* y;

  MK_DEVICE Head<T, A> at(int64_t index, int64_t head_cols) const {
    const auto offsets = map.locate(uint32_t(index));
    return {x + offsets[x_offset], cos + offsets[cos_offset], sin + offsets[sin_offset],
            y + index * head_cols};
  }
};

template <class T, class A, class S, bool Transposed>
struct Rotary : RowKernel<S> {
  struct Params {
    Grid grid;
    Heads<T, A> heads;
    int64_t head_cols;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    if (!row.exists()) return;
    p.heads.at(row.index, p.head_cols).template rotate<Transposed>(row, p.head_cols);
  }
};

// The heads of q, and then those of k.
template <class T, class A, class S, bool Transposed>
struct RotaryQk : RowKernel<S> {
  struct Params {
    Grid grid;
    Heads<T, A> q, k;
    int64_t q_rows;
    int64_t head_cols;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    if (!row.exists()) return;
    const Head<T, A> head = row.index < p.q_rows ? p.q.at(row.index, p.head_cols)
                                                 : p.k.at(row.index - p.q_rows, p.head_cols);
    head.template rotate<Transposed>(row, p.head_cols);
  }
};

}  // namespace mk
