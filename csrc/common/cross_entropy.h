// loss = max + log(sum of exp(x - max)) - expected, where `expected` is the mean of the logits
// under the smoothed target. dx = dloss * (softmax(x) - smoothed target) + dlogsumexp * softmax(x).
//
// A row may be one part of the vocabulary: the three statistics of the parts combine. `Extended`
// kernels also take the Extras, so that the plain loss pays nothing for them.
//
// With N the bytes of x, forward moves N and backward 2 N.
#pragma once

#include "common/group.h"

namespace mk {

template <class T>
struct Logits {
  Matrix<T> x;
  const int64_t* target;  // negative: the row is ignored
  int64_t first_word;     // of this shard
  int64_t vocabulary;     // over all shards
  float on_target;        // 1 - smoothing
  float on_each;          // smoothing / vocabulary
};

struct LogitStats {
  float max, sum, expected;
};

struct Extras {
  float z_loss;            // times the square of the logsumexp is added to the loss
  float cap, inverse_cap;  // a logit x counts as cap * tanh(x / cap); both 0 for no cap
};

template <int N>
MK_DEVICE Floats<N> exp_below(const Floats<N>& x, float max) {
  const float base = max == -infinity ? 0 : max;  // -inf throughout gives 0, not NaN
  return ((x - base) * log2_e).map([](float power) MK_INLINE { return fast_exp2(power); });
}

MK_DEVICE LogitStats merged(const LogitStats& a, const LogitStats& b) {
  const float max = max_number(a.max, b.max);
  const Floats<2> shares = exp_below<2>({a.max, b.max}, max);
  return {max, a.sum * shares[0] + b.sum * shares[1], a.expected + b.expected};
}

// cap * tanh(x / cap). The exponential form cancels near zero, where a polynomial fitted to 4e-9
// stands in for it.
MK_DEVICE float soft_capped(float x, const Extras& extras) {
  const float u = __builtin_fabsf(x) * extras.inverse_cap, s = u * u;
  const float change =
      s * (-0.333332839f +
           s * (0.133314913f + s * (-0.0537434975f + s * (0.0206505853f + s * -0.00571704258f))));
  const float far = extras.cap * (1 - 2 * fast_reciprocal(1 + fast_exp2(u * (2 * log2_e))));
  return u < 0.625f ? x + x * change : __builtin_copysignf(far, x);
}

template <bool Extended, int N>
MK_DEVICE Floats<N> capped(const Floats<N>& x, const Extras& extras) {
  if (!Extended || extras.cap == 0) return x;
  return x.map([&](float logit) MK_INLINE { return soft_capped(logit, extras); });
}

template <class T, class S, bool Extended>
struct CrossEntropyForward : RowKernel<S> {
  struct Params {
    Grid grid;
    Logits<T> logits;
    float* loss;  // right, like logsumexp, once `stats` covers the vocabulary
    float* logsumexp;
    LogitStats* stats;
    Extras extras;
    uint32_t merges;  // `stats` has those of other parts, to combine with; Extended only
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Row<S> row = group.own_row();
    const T* x = p.logits.x[row.index];

    // One pass: each thread rescales its sum whenever its own maximum grows.
    float own_max = -infinity, own_sum = 0, own_total = 0;
    const auto rescaled = [&](float max)
                              MK_INLINE { return own_sum * exp_below<1>({own_max}, max)[0]; };
    row.each_tile([&](const auto& tile) MK_INLINE {
      const auto values = read(tile, x, p.extras);
      const auto logits = [&](auto slot)
                              MK_INLINE { return tile.clip(values(slot), slot, -infinity); };
      float max = own_max;
      tile.each([&](auto slot) MK_INLINE {
        max = logits(slot).fold(Max{}, max);
        if (p.logits.on_each > 0) own_total = values(slot).fold(Sum{}, own_total);
      });
      own_sum = rescaled(max);
      own_max = max;
      tile.each([&](auto slot)
                    MK_INLINE { own_sum = exp_below(logits(slot), max).fold(Sum{}, own_sum); });
    });
    const float max = group.reduce(Max{}, own_max);
    const Floats<2> sums = group.reduce(Sum{}, Floats<2>{rescaled(max), own_total});

    if (!row.exists() || group.member() != 0) return;
    const int64_t target = p.logits.target[row.index];
    float expected = sums[1] * p.logits.on_each;
    if (target >= p.logits.vocabulary) {
      expected = not_a_number;
    } else if (target >= p.logits.first_word && target - p.logits.first_word < row.cols) {
      const float logit = load_element(x + (target - p.logits.first_word));
      expected += p.logits.on_target * capped<Extended, 1>({logit}, p.extras)[0];
    }
    LogitStats stats{max, sums[0], expected};
    if (Extended && p.merges) stats = merged(p.stats[row.index], stats);
    p.stats[row.index] = stats;
    p.loss[row.index] = target < 0 ? 0 : loss(stats, p.extras);
    p.logsumexp[row.index] = stats.max + natural_log(stats.sum);
  }

 private:
  // Unpacking is cheap enough to repeat at each use, and the cap is not.
  template <class Tile>
  MK_DEVICE static auto read(const Tile& tile, const T* x, const Extras& extras) {
    const auto packs = tile.read(x);
    const auto values = [packs, &extras](auto slot)
                            MK_INLINE { return capped<Extended>(packs(slot).floats(), extras); };
    if constexpr (Extended) {
      return tile.hold_each(values);
    } else {
      return values;
    }
  }

  MK_DEVICE static float loss(const LogitStats& stats, const Extras& extras) {
    const float log_sum = natural_log(stats.sum);
    const float plain = (stats.max - stats.expected) + log_sum;
    if (!Extended || extras.z_loss == 0) return plain;
    return plain + extras.z_loss * (stats.max + log_sum) * (stats.max + log_sum);
  }
};

template <class T, class S, bool Extended>
struct CrossEntropyBackward : RowKernel<S> {
  struct Params {
    Grid grid;
    Logits<T> logits;
    const float* dloss;
    const float* dlogsumexp;  // or null; Extended only
    const LogitStats* stats;  // over all shards
    T* dx;                    // may be x itself
    Extras extras;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    using Values = typename Row<S>::Values;
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    if (!row.exists()) return;
    const auto x = row.read(p.logits.x[row.index]);
    const LogitStats stats = p.stats[row.index];
    const int64_t target = p.logits.target[row.index];
    const float dloss = Extended && target < 0 ? 0 : p.dloss[row.index];
    const float dlogsumexp = Extended && p.dlogsumexp ? p.dlogsumexp[row.index] : 0;
    float inverse = target < p.logits.vocabulary ? fast_reciprocal(stats.sum) : not_a_number;
    const float dsum = dlogsumexp * inverse;
    if (Extended && p.extras.z_loss != 0) {
      inverse *= 1 + 2 * p.extras.z_loss * (stats.max + natural_log(stats.sum));
    }

    await_loads();
    row.each([&](auto slot) MK_INLINE {
      Values dx = Values::all(0);
      if (target >= 0 || dlogsumexp != 0) {
        const Values logits = capped<Extended>(x(slot).floats(), p.extras);
        const Values exps = exp_below(logits, stats.max);
        dx = exps * inverse - p.logits.on_each;
        const uint64_t hit = uint64_t(target) - uint64_t(p.logits.first_word + slot.col);
        if (hit < S::width) {
          dx = dx - Values::from(
                        [&](int j) MK_INLINE { return j == int(hit) ? p.logits.on_target : 0.0f; });
        }
        dx = dx * dloss;
        if (Extended) dx = dx + exps * dsum;
        if (Extended && p.extras.cap != 0) {
          // 1 - tanh^2, in factors that are exactly 0 at the cap.
          const Values cap = Values::all(p.extras.cap);
          dx = dx * ((cap - logits) * p.extras.inverse_cap) *
               ((cap + logits) * p.extras.inverse_cap);
        }
      }
      row.store(p.dx + row.offset(), slot, dx);
    });
  }
};

}  // namespace mk
