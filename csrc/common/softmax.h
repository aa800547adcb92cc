// y = dropout(softmax(scale * x)) over the keys that the mask and the causal rule leave visible.
// dx = scale * p * (dp - sum(dp * p)), with p the probabilities and dp their gradient.
//
// With N the bytes of x, forward moves 2 N and backward 3 N; causal rows are read only up to the
// diagonal, for 1.5 N and 2 N. Dropout adds nothing: backward recomputes p from x, not from y.
#pragma once

#include "common/dropout.h"
#include "common/group.h"

namespace mk {

template <class T>
struct SoftmaxParams {
  enum Operand { in_offset, mask_offset, dy_offset, out_row, query, operands };

  Grid grid;
  RowMap<operands> map;
  const T* in;  // x; or y, for backward without dropout
  const uint8_t* mask;
  const T* dy;
  T* out;
  float* stats;  // [rows, 2], with dropout: each row's maximum and 1 / sum
  int64_t mask_step;
  int64_t first_visible;  // keys that query 0 sees; each later query sees one more
  Dropout::Params dropout;
  const float* factor;  // of the scale, for one that lives on the device; or null
  float scale;
};

// One row of scores.
template <class T, class S, bool Masked>
class Keys {
  using Params = SoftmaxParams<T>;
  using Slot = typename Row<S>::Slot;
  using Values = typename Row<S>::Values;

  // The kernels for aligned rows save a multiplication a key: they take only a positive number.
  static constexpr bool any_scale = S::ragged;

  const Params& p_;
  typename RowMap<Params::operands>::Offsets at_;

 public:
  Row<S> row;
  Row<S> visible;  // the part of it up to the diagonal
  float scale;

  MK_DEVICE Keys(const Params& p, const Group<S>& group)
      : p_(p),
        at_(p.map.locate(uint32_t(group.own_index()))),
        row(group.row(uint32_t(at_[Params::out_row]), group.own_index() < p.grid.rows)),
        scale(any_scale && p.factor ? p.scale * *p.factor : p.scale) {
    const int64_t count = p.first_visible + uint32_t(at_[Params::query]);
    visible = row.up_to(count < 0 ? 0 : count < row.cols ? count : row.cols);
  }

  MK_DEVICE auto read_in() const { return loaded().read(p_.in + at_[Params::in_offset]); }
  MK_DEVICE auto read_dy() const { return loaded().read(p_.dy + at_[Params::dy_offset]); }

  // x times the sign of the scale, and -inf at hidden keys. The scale's magnitude is applied after
  // the maximum is subtracted, where it can neither overflow nor cost digits.
  MK_DEVICE auto scores() const {
    const float sign = !any_scale || scale > 0 ? 1 : scale < 0 ? -1 : scale;
    const auto x = read_in();
    const auto mask = visible.hold([this](Slot slot) MK_INLINE { return load_mask(slot); });
    issue_loads();
    return visible.hold_each([this, x, mask, sign](Slot slot) MK_INLINE {
      return hide(x(slot).floats() * sign, mask(slot), slot, -infinity);
    });
  }

  MK_DEVICE Values exponentials(const Values& scores, float max) const {
    const float rate = any_scale && scale == 0 ? 1 : __builtin_fabsf(scale) * log2_e;
    return ((scores - max) * rate).map([](float power) MK_INLINE { return fast_exp2(power); });
  }

  // Writes values(slot) up to the diagonal, and zeros past it.
  template <class F>
  MK_DEVICE void write(F values) const {
    await_loads();
    row.each([&](Slot slot) MK_INLINE {
      Pack<T, S::width> pack{};
      if (slot.col < visible.cols) pack = pack.round(values(slot));
      // Or clang 22 keeps an address from the loads, in two registers that cost a wave.
      if constexpr (S::threads == 32 && lanes == 64) slot.col = opaque(slot.col);
      row.store(p_.out + row.offset(), slot, pack);
    });
  }

  // For a row that held NaN or +inf. Its hidden keys are still exactly zero.
  MK_DEVICE void write_nan() const {
    write([&](Slot slot)
              MK_INLINE { return hide(Values::all(not_a_number), load_mask(slot), slot, 0); });
  }

 private:
  MK_DEVICE Row<S> loaded() const { return row.up_to_vector(visible.cols); }

  MK_DEVICE Pack<uint8_t, S::width> load_mask(Slot slot) const {
    if constexpr (Masked)
      return loaded().load(p_.mask + at_[Params::mask_offset], slot, p_.mask_step);
    return {};
  }

  MK_DEVICE Values hide(const Values& values, Pack<uint8_t, S::width> mask, Slot slot,
                        float fill) const {
    const auto unmasked = [&](int j) MK_INLINE { return mask.bits(j) ? fill : values[j]; };
    return visible.clip_anywhere(Values::from(unmasked), slot, fill);
  }
};

// p * factor, but exactly zero where p is: a hidden key takes and gives nothing, not even NaN.
template <int N>
MK_DEVICE Floats<N> weigh(const Floats<N>& p, const Floats<N>& factor) {
  return Floats<N>::from([&](int j) MK_INLINE { return p[j] == 0 ? 0.0f : p[j] * factor[j]; });
}

// The hardware's may be one unit off even at 1, and a row's only key must get exactly 1.
MK_DEVICE float refined_reciprocal(float x) {
  const float rough = fast_reciprocal(x);
  return multiply_add(rough, multiply_add(-x, rough, 1), rough);
}

template <class T, class S, bool Masked, bool Drops>
struct SoftmaxForward : RowKernel<S> {
  using Params = SoftmaxParams<T>;

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Keys<T, S, Masked> keys(p, group);
    const auto scores = keys.scores();

    float max = group.reduce(Max{}, keys.visible, scores);
    if (max == -infinity) max = 0;  // nothing is visible: every exponential becomes 0, not NaN
    const auto exponentials = keys.visible.hold_each(
        [&](auto slot) MK_INLINE { return keys.exponentials(scores(slot), max); });
    const Dropout dropout(p.dropout);  // its seed loads during the reduction
    const float sum = group.reduce(Sum{}, keys.visible, exponentials);
    const float inverse = sum == 0 ? 0 : refined_reciprocal(sum);

    if (Drops && keys.row.exists() && group.member() == 0) {
      p.stats[2 * keys.row.index] = max;
      p.stats[2 * keys.row.index + 1] = inverse;
    }
    if (sum != sum) return keys.write_nan();
    keys.write([&](auto slot) MK_INLINE {
      const auto y = exponentials(slot) * inverse;
      if constexpr (Drops) return dropout(y, keys.row.offset() + slot.col);
      return y;
    });
  }
};

// The mean of dp under the probabilities weights * inverse, as a rough value and a correction.
// In a peaked row dp - mean cancels, so fp32, which has the arithmetic to spare, refines it.
template <class T, class S, class Weights, class Dp>
MK_DEVICE Floats<2> mean_under(Group<S>& group, const Row<S>& row, const Weights& weights,
                               float inverse, const Dp& dp) {
  const auto mean_above = [&](float base) MK_INLINE {
    const auto terms = [&](auto slot) MK_INLINE { return weigh(weights(slot), dp(slot) - base); };
    return group.reduce(Sum{}, row, terms) * inverse;
  };
  const float rough = mean_above(0);
  return {rough, std::is_same_v<T, fp32> ? mean_above(rough) : 0};
}

template <class T, class S>
struct SoftmaxBackward : RowKernel<S> {
  using Params = SoftmaxParams<T>;

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Keys<T, S, false> keys(p, group);
    const auto y = keys.read_in();
    const auto dy = keys.read_dy();
    const auto probabilities = [&](auto slot) MK_INLINE {
      return keys.visible.clip_anywhere(y(slot).floats(), slot, 0);
    };
    const auto dp = [&](auto slot) MK_INLINE { return dy(slot).floats(); };

    const auto mean = mean_under<T>(group, keys.visible, probabilities, 1, dp);
    keys.write([&](auto slot) MK_INLINE {
      return weigh(probabilities(slot), (dp(slot) - mean[0] - mean[1]) * keys.scale);
    });
  }
};

template <class T, class S, bool Masked>
struct SoftmaxDropoutBackward : RowKernel<S> {
  using Params = SoftmaxParams<T>;

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Keys<T, S, Masked> keys(p, group);
    const Dropout dropout(p.dropout);
    const float max = keys.row.exists() ? p.stats[2 * keys.row.index] : 0;
    const float inverse = keys.row.exists() ? p.stats[2 * keys.row.index + 1] : 0;
    const auto dy = keys.read_dy();
    const auto scores = keys.scores();

    // p is exponentials * inverse; that factor is applied once a row, not once a key.
    const auto exponentials = keys.visible.hold_each(
        [&](auto slot) MK_INLINE { return keys.exponentials(scores(slot), max); });
    const auto dp = keys.visible.hold_each([&](auto slot) MK_INLINE {
      return dropout(dy(slot).floats(), keys.row.offset() + slot.col);
    });
    const auto mean = mean_under<T>(group, keys.visible, exponentials, inverse, dp);

    if (inverse != inverse) return keys.write_nan();
    keys.write([&](auto slot) MK_INLINE {
      return weigh(exponentials(slot), (dp(slot) - mean[0] - mean[1]) * (inverse * keys.scale));
    });
  }
};

}  // namespace mk
