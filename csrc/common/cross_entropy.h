// loss = max + log(sum of exp(x - max)) - expected, where `expected` is the mean of the logits
// under the smoothed target. dx = dloss * (softmax(x) - smoothed target).
//
// A row may be one shard of the vocabulary: the three statistics of the shards combine.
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

template <int N>
MK_DEVICE Floats<N> exp_below(const Floats<N>& x, float max) {
  const float base = max == -infinity ? 0 : max;  // -inf throughout gives 0, not NaN
  return ((x - base) * log2_e).map([](float power) MK_INLINE { return fast_exp2(power); });
}

template <class T, class S>
struct CrossEntropyForward : RowKernel<S> {
  struct Params {
    Grid grid;
    Logits<T> logits;
    float* loss;  // right when there is one shard
    LogitStats* stats;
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
      const auto packs = tile.read(x);
      const auto logits = [&](auto slot) MK_INLINE {
        return tile.clip(packs(slot).floats(), slot, -infinity);
      };
      float max = own_max;
      tile.each([&](auto slot) MK_INLINE {
        max = logits(slot).fold(Max{}, max);
        if (p.logits.on_each > 0) own_total = packs(slot).floats().fold(Sum{}, own_total);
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
      expected += p.logits.on_target * load_element(x + (target - p.logits.first_word));
    }
    p.stats[row.index] = {max, sums[0], expected};
    p.loss[row.index] = target < 0 ? 0 : (max - expected) + natural_log(sums[0]);
  }
};

template <class T, class S>
struct CrossEntropyBackward : RowKernel<S> {
  struct Params {
    Grid grid;
    Logits<T> logits;
    const float* dloss;
    const LogitStats* stats;  // over all shards
    T* dx;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    using Values = typename Row<S>::Values;
    const Row<S> row = Group<S>(p.grid, shared, block).own_row();
    if (!row.exists()) return;
    const auto x = row.read(p.logits.x[row.index]);
    const LogitStats stats = p.stats[row.index];
    const int64_t target = p.logits.target[row.index];
    const float dloss = p.dloss[row.index];
    const float inverse = target < p.logits.vocabulary ? fast_reciprocal(stats.sum) : not_a_number;

    row.each([&](auto slot) MK_INLINE {
      Values dx = Values::all(0);
      if (target >= 0) {
        dx = exp_below(x(slot).floats(), stats.max) * inverse - p.logits.on_each;
        const uint64_t hit = uint64_t(target) - uint64_t(p.logits.first_word + slot.col);
        if (hit < S::width) {
          dx = dx - Values::from(
                        [&](int j) MK_INLINE { return j == int(hit) ? p.logits.on_target : 0.0f; });
        }
        dx = dx * dloss;
      }
      row.store(p.dx + row.offset(), slot, dx);
    });
  }
};

}  // namespace mk
