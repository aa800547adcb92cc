// Splits groups of queries, a key and a value. Each query and key gets an RMSNorm, and is rotated.
//
// A row is one group's heads, in turn, so its threads read the tables and the weights once. A
// thread keeps its columns. It also loads their partners in the rotation, which a neighbour has
// brought into the cache. Backward computes rstd again, and sums both weights' gradients as it
// goes.
//
// With N the bytes of the input and V those of its values, forward moves 2 N, or 2 (N - V) if it
// leaves the values where they are. Backward moves 3 N - V.
#pragma once

#include <utility>

#include "common/column_sums.h"

namespace mk {

template <class T, int N>
struct Several {
  T at[N];
};

template <class F, int... I>
MK_DEVICE auto several(F make, std::integer_sequence<int, I...>) {
  return Several<decltype(make(0)), sizeof...(I)>{{make(I)...}};
}

// make(i) for each i below N. A streamed row's values are closures, which no loop could assign.
template <int N, class F>
MK_DEVICE auto several(F make) {
  return several(make, std::make_integer_sequence<int, N>{});
}

// Which of a head's columns turn into each other: c and c + half, for each c below half.
template <class S>
struct Pairing {
  using Index = typename S::Index;
  using Slot = typename Row<S>::Slot;
  using Values = typename Row<S>::Values;

  Row<S> row;
  Index half;

  template <class T>
  struct Pair {
    Pack<T, S::width> own, partner;  // a column that is not rotated has 0 for a partner
  };

  MK_DEVICE Pairing(const Row<S>& row, int64_t half) : row(row), half(row.exists() ? half : 0) {}

  MK_DEVICE Pairing only_if(bool present) const {
    return {row.up_to(present ? row.cols : 0), half};
  }
  MK_DEVICE Row<S> rotated() const { return row.up_to(2 * half); }

  template <class T>
  MK_DEVICE Pack<T, S::width> load_partner(const T* data, Slot slot) const {
    if constexpr (!S::ragged) return rotated().load(data + (slot.col < half ? half : -half), slot);
    auto pack = row.up_to(half).load(data + half, slot);  // a vector may reach into both halves
    const auto rest =
        Row<S>{row.index, half, row.first - half}.load(data, {slot.i, slot.col - half});
    MK_UNROLL
    for (int w = 0; w < pack.size; ++w) pack.words[w] |= rest.words[w];
    return pack;
  }

  template <class T>
  MK_DEVICE auto read(const T* data) const {
    return row.hold([*this, data](Slot slot) MK_INLINE {
      if (S::ragged && !row.exists()) return Pair<T>{};  // `data` may then be null
      return Pair<T>{row.load(data, slot), load_partner(data, slot)};
    });
  }

  // cos, with 1 past the rotated columns.
  MK_DEVICE Values cosines(const Values& cos, Slot slot) const {
    return Values::from([&](int j) MK_INLINE { return col(slot, j) < 2 * half ? cos[j] : 1; });
  }

  MK_DEVICE Values negate_first_half(const Values& sin, Slot slot) const {
    return Values::from([&](int j) MK_INLINE { return col(slot, j) < half ? -sin[j] : sin[j]; });
  }

 private:
  MK_DEVICE static Index col(Slot slot, int j) { return slot.col + (S::ragged ? j : 0); }
};

// A column's result is own * this + partner * that.
template <int N>
struct Mix {
  Floats<N> own, partner;

  template <class Pair>
  MK_DEVICE Floats<N> of(const Pair& pair) const {
    return pair.own.floats() * own + pair.partner.floats() * partner;
  }
};

template <class T, class P>
struct QkvInput {
  const T* x;  // null in backward, if there is no norm
  const float* cos;
  const float* sin;
  const P* weights[2];  // of the queries and of the key; null for no norm
  int64_t queries;      // in a group
  int64_t half;         // of the rotated columns
  float weight_offset;  // 1 if the weights are zero-centred or absent, else 0
  float inverse_cols;
  float eps;

  MK_DEVICE bool normed() const { return weights[0] != nullptr; }
  MK_DEVICE float rstd(float squares) const {
    return normed() ? fast_rsqrt(squares * inverse_cols + eps) : 1;
  }
};

enum HeadKind { query, key };

// The other kernels take one query at a time, as unrolling them is slow to compile.
template <class S>
constexpr bool is_usual = S::tier == resident && !S::ragged;

template <class T, class P, class S>
struct SplitQkvForward : RowKernel<S> {
  static constexpr int batch = is_usual<S> ? 4 : 1;  // queries in flight
  enum Operand { x_offset, table_offset, operands };

  struct Params {
    Grid grid;  // a row for each group, as wide as a head
    RowMap<operands> map;
    QkvInput<T, P> in;
    T *q, *k;
    T* v;  // null to leave the values where they are
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Row<S> row = group.own_row();
    const Pairing<S> pairs(row, p.in.half);
    const auto offsets = p.map.locate(row.exists() ? uint32_t(row.index) : 0);
    const T* x = p.in.x + offsets[x_offset];
    const int queries = p.in.queries;

    const auto fetch = [&](int head) MK_INLINE {
      return pairs.only_if(head < queries).read(x + int64_t(head) * row.cols);
    };
    const auto heads = several<batch>(fetch);
    const auto k = pairs.read(x + int64_t(queries) * row.cols);
    const auto v = row.read_if(p.v, x + int64_t(queries + 1) * row.cols);
    const auto cos = pairs.rotated().read(p.in.cos + offsets[table_offset]);
    const auto sin = pairs.rotated().read(p.in.sin + offsets[table_offset]);
    const auto q_weight = pairs.only_if(p.in.normed()).read(p.in.weights[query]);
    const auto k_weight = pairs.only_if(p.in.normed()).read(p.in.weights[key]);
    issue_loads();
    await_loads();

    const auto mix_for = [&](const auto& weight) MK_INLINE {
      return row.hold([&](auto slot) MK_INLINE {
        const float offset = p.in.weight_offset;
        return Mix<S::width>{
            pairs.cosines(cos(slot).floats(), slot) * (weight(slot).own.floats() + offset),
            pairs.negate_first_half(sin(slot).floats(), slot) *
                (weight(slot).partner.floats() + offset)};
      });
    };
    const auto emit = [&](const auto& head, const auto& mix, T* y) MK_INLINE {
      const float rstd = p.in.rstd(group.reduce(Sum{}, row, [&](auto slot) MK_INLINE {
        return head(slot).own.floats() * head(slot).own.floats();
      }));
      row.each([&](auto slot) MK_INLINE { row.store(y, slot, mix(slot).of(head(slot)) * rstd); });
    };

    if (p.v) row.each([&](auto slot) MK_INLINE { row.store(p.v + row.offset(), slot, v(slot)); });
    emit(k, mix_for(k_weight), p.k + row.offset());
    const auto mix = mix_for(q_weight);
    T* q = p.q + row.offset() * queries;
    const auto emit_batch = [&](const auto& heads, int first) MK_INLINE {
      MK_UNROLL
      for (int i = 0; i < batch; ++i) {
        if (first + i < queries) emit(heads.at[i], mix, q + int64_t(first + i) * row.cols);
      }
    };
    emit_batch(heads, 0);
    for (int first = batch; first < queries; first += batch) {
      const auto more = several<batch>([&](int i) MK_INLINE { return fetch(first + i); });
      issue_loads();
      await_loads();
      emit_batch(more, first);
    }
  }
};

template <class T, class P, class S>
struct SplitQkvBackward : SummingKernel<S, P, 2> {
  using Base = SummingKernel<S, P, 2>;
  using Values = typename Row<S>::Values;
  static constexpr int batch = is_usual<S> ? 2 : 1;  // queries in flight
  enum Operand { x_offset, table_offset, dq_offset, dk_offset, dv_offset, operands };

  struct Params {
    Grid grid;  // a row for each group, as wide as a head
    typename Base::Targets sums;
    RowMap<operands> map;
    QkvInput<T, P> in;
    const T *dq, *dk, *dv;
    int64_t dq_head_stride;
    T* dx;
  };

  template <class Dy, class X>
  struct Fetched {
    Dy dy;
    X x;
  };

  MK_DEVICE static void run(const Params& p, typename Base::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared.group, block);
    typename Base::Sums sums(p.grid, group, shared.sums, p.sums.partials);
    const auto q_weight = group.columns().read_if(p.in.normed(), p.in.weights[query]);
    const auto k_weight = group.columns().read_if(p.in.normed(), p.in.weights[key]);
    const int queries = p.in.queries;

    const auto locate = [&](const Row<S>& row) MK_INLINE {
      return p.map.locate(row.exists() ? uint32_t(row.index) : 0);
    };
    group.each_row(locate, [&](const Row<S>& row, const auto& offsets) MK_INLINE {
      const Pairing<S> pairs(row, p.in.half);
      const auto fetch = [&](bool present, int head, const T* dy) MK_INLINE {
        const auto dys = pairs.only_if(present).read(dy);
        const T* x = p.in.x + (p.in.normed() ? offsets[x_offset] + int64_t(head) * row.cols : 0);
        const auto xs = row.read_if(present && p.in.normed(), x);
        return Fetched<std::decay_t<decltype(dys)>, std::decay_t<decltype(xs)>>{dys, xs};
      };
      const auto fetch_queries = [&](int first) MK_INLINE {
        return several<batch>([&](int i) MK_INLINE {
          const int head = first + i;
          return fetch(head < queries, head, p.dq + offsets[dq_offset] + head * p.dq_head_stride);
        });
      };
      const auto heads = fetch_queries(0);
      const auto k = fetch(true, queries, p.dk + offsets[dk_offset]);
      const auto dv = row.read(p.dv + offsets[dv_offset]);
      const auto cos = pairs.rotated().read(p.in.cos + offsets[table_offset]);
      const auto sin = row.hold([&](auto slot) MK_INLINE {
        return pairs.load_partner(p.in.sin + offsets[table_offset], slot);
      });
      issue_loads();
      await_loads();

      const auto unrotate = row.hold([&](auto slot) MK_INLINE {
        return Mix<S::width>{pairs.cosines(cos(slot).floats(), slot),
                             pairs.negate_first_half(sin(slot).floats() * -1.0f, slot)};
      });
      T* dx = p.dx + row.offset() * (queries + 2);
      const auto emit = [&](const auto& in, const auto& weight, HeadKind kind, int head) MK_INLINE {
        const auto dnormed =
            row.hold([&](auto slot) MK_INLINE { return unrotate(slot).of(in.dy(slot)); });
        const auto g = [&](auto slot) MK_INLINE {
          return dnormed(slot) * (weight(slot).floats_again() + p.in.weight_offset);
        };
        auto totals = Floats<2>::all(0);  // of x * x, and of g * x
        row.each([&](auto slot) MK_INLINE {
          const Values x = in.x(slot).floats();
          totals = {(x * x).fold(Sum{}, totals[0]), (g(slot) * x).fold(Sum{}, totals[1])};
        });
        totals = group.reduce(Sum{}, totals);
        const float rstd = p.in.rstd(totals[0]);
        const float mean = p.in.normed() ? totals[1] * rstd * p.in.inverse_cols : 0;
        row.each([&](auto slot) MK_INLINE {
          const Values unit = in.x(slot).floats() * rstd;
          sums.add(kind, slot, dnormed(slot) * unit);
          row.store(dx + int64_t(head) * row.cols, slot, (g(slot) - unit * mean) * rstd);
        });
      };
      const auto emit_queries = [&](const auto& heads, int first) MK_INLINE {
        MK_UNROLL
        for (int i = 0; i < batch; ++i) {
          if (first + i < queries) emit(heads.at[i], q_weight, query, first + i);
        }
      };

      row.each([&](auto slot)
                   MK_INLINE { row.store(dx + int64_t(queries + 1) * row.cols, slot, dv(slot)); });
      emit(k, k_weight, key, queries);
      emit_queries(heads, 0);
      for (int first = batch; first < queries; first += batch) {
        const auto more = fetch_queries(first);
        issue_loads();
        await_loads();
        emit_queries(more, first);
      }
    });
    sums.publish();
  }
};

}  // namespace mk
