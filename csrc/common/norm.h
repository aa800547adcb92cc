// y = unit * weight + bias, with unit = (x - mean) * rstd. RMSNorm has no mean and no bias.
// dx = rstd * (g - mean(g) - unit * mean(g * unit)), with g = dy * weight.
// dweight = sum of dy * unit and dbias = sum of dy, over the rows.
//
// With N the bytes of x, forward moves 2 N and backward 3 N. Forward takes its row from a Source
// and backward hands dx to a Sink, so other ops fuse in at either end (see dropout_add.h).
#pragma once

#include "common/column_sums.h"

namespace mk {

template <class X>
struct PlainSource {
  Matrix<X> x;

  template <class S>
  MK_DEVICE auto values(const Row<S>& row) const {
    const auto packs = row.read(x[row.index]);
    return [packs](auto slot) MK_INLINE { return packs(slot).floats(); };
  }
};

template <class X>
struct PlainSink {
  static constexpr int sums = 0;
  X* dx;

  // Starts whatever loads it needs, and returns the function that takes each vector of dx.
  template <class S>
  MK_DEVICE auto open(const Row<S>& row) const {
    return [this, row](auto slot, const auto& values, auto&)
               MK_INLINE { row.store(dx + row.offset(), slot, values); };
  }
};

template <class P>
struct Affine {
  const P* weight;      // null: no weight
  const P* bias;        // null: no bias
  float weight_offset;  // 1 if the weight is zero-centred or absent, else 0
  float inverse_cols;
};

template <class Source, class P, class Y, class S, bool Rms>
struct NormForward : RowKernel<S> {
  struct Params {
    Grid grid;
    Source source;
    Affine<P> affine;
    Y* y;
    float* mean;
    float* rstd;
    float eps;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Row<S> row = group.own_row();
    const auto x = p.source.values(row);

    // A constant row of large values must not be normalised to the rounding noise of its mean.
    // 16-bit rows of whole vectors then sum exactly; for the rest, `error` measures that noise.
    constexpr bool corrected = !Rms && (S::width == 4 || S::ragged);
    float mean = 0, error = 0;
    if constexpr (!Rms) {
      const float sum = group.reduce(Sum{}, row, x);
      mean = sum * p.affine.inverse_cols;
      mean += multiply_add(-mean, float(row.cols), sum) * p.affine.inverse_cols;
    }
    auto moments = Floats < corrected ? 2 : 1 > ::all(0);
    row.each([&](auto slot) MK_INLINE {
      auto centred = x(slot) - mean;
      if constexpr (S::ragged && !Rms) centred = row.clip(centred, slot, 0);
      moments[0] = (centred * centred).fold(Sum{}, moments[0]);
      if constexpr (corrected) moments[1] = centred.fold(Sum{}, moments[1]);
    });
    const auto weights = row.read_parameter(p.affine.weight);
    const auto biases = row.read_parameter(Rms ? nullptr : p.affine.bias);
    moments = group.reduce(Sum{}, moments) * p.affine.inverse_cols;
    if constexpr (corrected) error = moments[1];
    float variance = moments[0] - error * error;
    if (corrected && variance < 0) variance = 0;
    const float rstd = fast_rsqrt(variance + p.eps);

    await_loads();
    if (row.exists() && group.member() == 0) {
      if constexpr (!Rms) p.mean[row.index] = mean + error;
      p.rstd[row.index] = rstd;
    }
    row.each([&](auto slot) MK_INLINE {
      const auto weight = weights(slot).floats() + p.affine.weight_offset;
      auto y = (x(slot) - mean - error) * rstd * weight;
      if constexpr (!Rms) y = y + biases(slot).floats();
      row.store(p.y + row.offset(), slot, y);
    });
  }
};

// `Saved` is the type of x or, with FromOutput, of y, from which unit is then recovered.
template <class Sink, class Saved, class P, class Y, class S, bool Rms, bool FromOutput>
struct NormBackward : SummingKernel<S, P, Sink::sums + (Rms ? 1 : 2)> {
  using Base = SummingKernel<S, P, Sink::sums + (Rms ? 1 : 2)>;
  static constexpr int dweight = Sink::sums, dbias = Sink::sums + 1;
  // Below this magnitude, y holds too little of unit to be worth dividing by the weight.
  static constexpr float least_weight = 1e-6f;

  struct Params {
    Grid grid;
    typename Base::Targets sums;
    Sink sink;
    Affine<P> affine;
    Matrix<Y> dy;
    Matrix<Saved> saved;
    const float* mean;
    const float* rstd;
  };

  template <class Dy, class Input>
  struct Fetched {
    Dy dy;
    Input saved;
    float mean, rstd;
  };

  MK_DEVICE static void run(const Params& p, typename Base::Shared& shared, int64_t block) {
    using Values = typename Row<S>::Values;
    Group<S> group(p.grid, shared.group, block);
    typename Base::Sums sums(p.grid, group, shared.sums, p.sums.partials);
    const Row<S> columns = group.columns();
    const auto weights = parameter(columns, p.affine.weight);
    const auto biases = parameter(columns, FromOutput && !Rms ? p.affine.bias : nullptr);
    const auto weight = [&](auto slot)
                            MK_INLINE { return unpack(weights(slot)) + p.affine.weight_offset; };

    const auto fetch = [&](const Row<S>& row) MK_INLINE {
      const auto dy = row.read(p.dy[row.index]);
      const auto saved = row.read(p.saved[row.index]);
      return Fetched<std::decay_t<decltype(dy)>, std::decay_t<decltype(saved)>>{
          dy, saved, !Rms && !FromOutput && row.exists() ? *in_global(p.mean + row.index) : 0,
          row.exists() ? *in_global(p.rstd + row.index) : 0};
    };

    group.each_row(fetch, [&](const Row<S>& row, const auto& in) MK_INLINE {
      const auto emit = p.sink.open(row);
      // unit; or from the output, unit * weight, which spares the first pass a division.
      const auto normalised = [&](auto slot) MK_INLINE {
        const Values saved = unpack(in.saved(slot));
        if constexpr (FromOutput) return Rms ? saved : saved - unpack(biases(slot));
        return (saved - in.mean) * in.rstd;
      };

      auto means = Floats < Rms ? 1 : 2 > ::all(0);  // of g * unit, and of g
      row.each([&](auto slot) MK_INLINE {
        const Values dy = unpack(in.dy(slot)), g = dy * weight(slot), normal = normalised(slot);
        means[0] = ((FromOutput ? dy : g) * normal).fold(Sum{}, means[0]);
        sums.add(dweight, slot, dy * normal);
        if constexpr (!Rms) {
          means[1] = g.fold(Sum{}, means[1]);
          sums.add(dbias, slot, dy);
        }
      });
      means = group.reduce(Sum{}, means) * p.affine.inverse_cols;

      row.each([&](auto slot) MK_INLINE {
        const Values w = weight(slot);
        Values g = unpack(in.dy(slot)) * w, unit = normalised(slot);
        if constexpr (FromOutput) unit = unit * inverse(w);
        if constexpr (!Rms) g = g - means[1];
        emit(slot, (g - unit * means[0]) * in.rstd, sums);
      });
    });
    if constexpr (FromOutput) {
      columns.each([&](auto slot) MK_INLINE {
        // Loaded again: with the copy from the loop, the widest rows spill on Intel.
        const Values stored = columns.load_or_zero(p.affine.weight, slot).floats();
        sums.scale(dweight, slot, inverse(stored + p.affine.weight_offset));
      });
    }
    sums.publish();
  }

 private:
  MK_DEVICE static Floats<S::width> inverse(const Floats<S::width>& weight) {
    return weight.map([](float w) MK_INLINE {
      return __builtin_fabsf(w) < least_weight ? 0.0f : fast_reciprocal(w);
    });
  }

  // With many elements a thread, repeating some arithmetic is cheaper than the registers to keep
  // it. On CDNA, clang 22 needs the same for the narrowest and the widest rows.
  template <class T>
  MK_DEVICE static auto unpack(const Pack<T, S::width>& pack) {
    constexpr bool tight = lanes == 64 && (Rms ? S::threads == 16 : S::tier == Tier::streamed);
    return FromOutput || S::vectors * S::width > 16 || tight ? pack.floats_again() : pack.floats();
  }

  // A thread keeps its columns, so it loads their parameters once, if they leave room for the row.
  // An absent one reads as zero.
  MK_DEVICE static auto parameter(const Row<S>& columns, const P* data) {
    const auto load = [columns, data](auto slot)
                          MK_INLINE { return columns.load_or_zero(data, slot); };
    if constexpr (S::vectors * sizeof(Pack<P, S::width>) > 64) {
      return load;
    } else {
      return columns.hold(load);
    }
  }
};

}  // namespace mk
