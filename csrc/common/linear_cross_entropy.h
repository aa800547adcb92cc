// Adds the output layer's weight gradient, from nothing but the loss's inputs and statistics.
//
// It makes a step right whose gradient was computed ahead for other tokens' weights. Only the
// device knows whether that happened, and a library's product cannot be skipped from there. So this
// is launched at every step, and normally reads one flag. It uses no matrix units, and is slow.
#pragma once

#include "common/cross_entropy.h"

namespace mk {

template <class T, class S>
struct RedoWeightGradient : RowKernel<S> {
  static constexpr int batch = 4;  // tokens that share a pass over the word's row

  struct Params {
    Grid grid;  // of the weight
    const uint8_t* needed;
    Logits<T> hidden;  // `x` has the tokens' features
    Matrix<T> weight;
    const float* dloss;
    const LogitStats* stats;
    float* dweight;
    int64_t tokens;
    Extras extras;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    if (!*p.needed) return;
    Group<S> group(p.grid, shared, block);
    const Row<S> row = group.own_row();
    for (int64_t first = 0; first < p.tokens; first += batch) {
      const auto features = [&](int i, auto slot) MK_INLINE {
        return row.read_if(first + i < p.tokens, p.hidden.x[first + i])(slot).floats();
      };
      auto logits = Floats<batch>::all(0);
      row.each([&](auto slot) MK_INLINE {
        const auto weight = row.load(p.weight[row.index], slot).floats();
        MK_UNROLL
        for (int i = 0; i < batch; ++i) {
          logits[i] = (features(i, slot) * weight).fold(Sum{}, logits[i]);
        }
      });
      const auto dlogits = Floats<batch>::from([&](int i) MK_INLINE {
        const float logit = group.reduce(Sum{}, logits[i]);
        return first + i < p.tokens ? gradient(p, logit, first + i, row.index) : 0;
      });
      row.each([&](auto slot) MK_INLINE {
        auto total = row.load(p.dweight + row.offset(), slot).floats();
        MK_UNROLL
        for (int i = 0; i < batch; ++i) total = total + features(i, slot) * dlogits[i];
        row.store(p.dweight + row.offset(), slot, total);
      });
    }
  }

 private:
  MK_DEVICE static float gradient(const Params& p, float product, int64_t token, int64_t word) {
    const int64_t target = p.hidden.target[token];
    if (target < 0) return 0;
    const LogitStats stats = p.stats[token];
    // The statistics are those of rounded logits. On Intel, a lone pair would go through memory.
    const auto rounded = Pack<T, S::width>::round(Floats<S::width>::all(product));
    const auto x = capped<true, 1>({rounded.floats()[0]}, p.extras);
    const float growth = 1 + 2 * p.extras.z_loss * (stats.max + natural_log(stats.sum));
    const float hit = target == p.hidden.first_word + word ? p.hidden.on_target : 0;
    const float dx = exp_below(x, stats.max)[0] * fast_reciprocal(stats.sum) * growth;
    const float tanh = x[0] * p.extras.inverse_cap;
    return (dx - p.hidden.on_each - hit) * p.dloss[token] * (1 - tanh) * (1 + tanh);
  }
};

}  // namespace mk
