// y = f(x + bias), or with a gate y = f(a) * b, where a and b are the halves of x + bias.
// Backward recomputes f, and sums dbias in the pass that writes dx.
//
// With N the bytes of y, forward moves 2 N and backward 3 N; with a gate, 3 N and 5 N.
#pragma once

#include "common/column_sums.h"

namespace mk {

struct ValueAndSlope {
  float value, slope;
};

template <int N>
struct ValuesAndSlopes {
  Floats<N> value, slope;
};

template <class F, int N>
MK_DEVICE ValuesAndSlopes<N> at_each(const Floats<N>& x) {
  ValuesAndSlopes<N> each;
  MK_UNROLL
  for (int j = 0; j < N; ++j) {
    const ValueAndSlope f = F::at(x[j]);
    each.value[j] = f.value;
    each.slope[j] = f.slope;
  }
  return each;
}

// x * sigmoid(u), and its slope given du/dx.
MK_DEVICE ValueAndSlope times_sigmoid(float x, float u, float du) {
  const float odds = fast_exp2(u * -log2_e);
  const float sigmoid = fast_reciprocal(1 + odds);
  // sigmoid - 1, without the cancellation. Where the odds overflow, the maximum skips the NaN.
  const float shortfall = max_number(-odds * sigmoid, -1);
  const float value = x * sigmoid;
  return {value, sigmoid - value * shortfall * du};
}

struct Silu {
  MK_DEVICE static ValueAndSlope at(float x) { return times_sigmoid(x, x, 1); }
};

// (1 + tanh(v)) / 2 is sigmoid(2 v), which is cheaper and does not cancel for negative x.
struct GeluTanh {
  MK_DEVICE static ValueAndSlope at(float x) {
    constexpr float linear = 1.5957691216057308f;  // 2 sqrt(2 / pi)
    constexpr float cubic = linear * 0.044715f;
    return times_sigmoid(x, x * (linear + cubic * (x * x)), linear + 3 * cubic * (x * x));
  }
};

// The normal tail by Abramowitz and Stegun's 26.2.17, to 7.5e-8. It shares its exponential with
// the slope and has no branch; the library's erf alone would make the kernel compute-bound.
struct GeluErf {
  MK_DEVICE static ValueAndSlope at(float x) {
    const float density = 0.3989422804014327f * fast_exp2(x * x * (-0.5f * log2_e));
    const float t = fast_reciprocal(1 + 0.2316419f * __builtin_fabsf(x));
    const float tail =
        density * t *
        (0.319381530f +
         t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float below = x < 0 ? tail : 1 - tail;
    return {x * below, below + x * density};
  }
};

// NaN passes through, as in torch.
struct Relu {
  MK_DEVICE static ValueAndSlope at(float x) { return {x <= 0 ? 0 : x, x <= 0 ? 0.0f : 1.0f}; }
};

struct Identity {
  MK_DEVICE static ValueAndSlope at(float x) { return {x, 1}; }
};

template <class T, class P>
struct ActivationInput {
  Matrix<T> x;
  const P* bias;
  int64_t starts[2];  // the first columns of a and b: forks differ on which half is the gate
};

// A thread's share of a and, with a gate, of b. An absent bias reads as zero.
template <class T, class S, bool Gated>
struct Halves {
  typename Row<S>::template Held<Pack<T, S::width>> parts[Gated ? 2 : 1];

  MK_DEVICE Halves(const Row<S>& row, const T* data, const int64_t* starts, bool present = true) {
    MK_UNROLL
    for (int part = 0; part <= Gated; ++part) {
      parts[part] = row.read_if(present, present ? data + starts[part] : data);
    }
  }

  MK_DEVICE auto operator()(int part, typename Row<S>::Slot slot) const {
    return parts[part](slot).floats();
  }
};

template <class F, bool Gated, class T, class P, class S>
struct ActivationForward : RowKernel<S> {
  struct Params {
    Grid grid;  // of y
    ActivationInput<T, P> in;
    T* y;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    const Halves<T, S, Gated> x(row, p.in.x[row.index], p.in.starts);
    const Halves<P, S, Gated> bias(row, p.in.bias, p.in.starts, p.in.bias);
    await_loads();
    row.each([&](auto slot) MK_INLINE {
      auto y = (x(0, slot) + bias(0, slot)).map([](float a) MK_INLINE { return F::at(a).value; });
      if constexpr (Gated) y = y * (x(1, slot) + bias(1, slot));
      row.store(p.y + row.offset(), slot, y);
    });
  }
};

template <class F, bool Gated, class T, class P, class S>
struct ActivationBackward : SummingKernel<S, P, Gated ? 2 : 1> {
  static constexpr int parts = Gated ? 2 : 1;
  using Base = SummingKernel<S, P, parts>;

  struct Params {
    Grid grid;  // of y
    typename Base::Targets sums;
    Matrix<T> dy;
    ActivationInput<T, P> in;
    T* dx;
  };

  struct Fetched {
    typename Row<S>::template Held<Pack<T, S::width>> dy;
    Halves<T, S, Gated> x;
  };

  MK_DEVICE static void run(const Params& p, typename Base::Shared& shared, int64_t block) {
    using Values = typename Row<S>::Values;
    const Group<S> group(p.grid, shared.group, block);
    typename Base::Sums sums(p.grid, group, shared.sums, p.sums.partials);
    const Halves<P, S, Gated> bias(group.columns(), p.in.bias, p.in.starts, p.in.bias);

    const auto fetch = [&](const Row<S>& row) MK_INLINE {
      return Fetched{row.read(p.dy[row.index]), {row, p.in.x[row.index], p.in.starts}};
    };
    group.each_row(fetch, [&](const Row<S>& row, const Fetched& in) MK_INLINE {
      row.each([&](auto slot) MK_INLINE {
        const auto emit = [&](int part, const Values& dx) MK_INLINE {
          row.store(p.dx + parts * row.offset() + p.in.starts[part], slot, dx);
          sums.add(part, slot, dx);
        };
        const Values a = in.x(0, slot) + bias(0, slot), dy = in.dy(slot).floats();
        const auto [value, slope] = at_each<F>(a);
        if constexpr (Gated) {
          emit(0, dy * slope * (in.x(1, slot) + bias(1, slot)));
          emit(1, dy * value);
        } else {
          emit(0, dy * slope);
        }
      });
    });
    sums.publish();
  }
};

}  // namespace mk
