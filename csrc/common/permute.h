// Copies tokens to their experts' rows, and adds those rows back into their tokens.
//
// Every kernel works by token, from a list of the token's rows. So a token is read or written once,
// and its sum has one owner and a fixed order: there are no atomics. With N the bytes of the tokens
// and M those of the rows, each moves N + M, and the backward of a weighted sum N + 2 M.
#pragma once

#include "common/group.h"

namespace mk {

// For each token: how many experts it has, how many all tokens have, and then its rows, ascending.
struct Places {
  enum Entry { own_count, total_count, header };

  const int32_t* lists;
  int64_t experts;
  int64_t rows;  // that exist. A list may name later ones, which are dropped

  MK_DEVICE const int32_t* of(int64_t token) const {
    return in_global(lists + token * (header + experts));
  }

  MK_DEVICE int count(int64_t token) const {
    const int count = of(token)[own_count];
    return count < experts ? count : int(experts);
  }

  // The rows from entry `first` on, with -1 for none. It needs no count, so waits for none.
  template <int N>
  struct Batch {
    int32_t at[N];
  };

  template <int N>
  MK_DEVICE Batch<N> batch(int64_t token, int first) const {
    Batch<N> batch;
    MK_UNROLL
    for (int i = 0; i < N; ++i) {
      batch.at[i] = of(token)[first + i < experts ? header + first + i : own_count];
    }
    MK_UNROLL
    for (int i = 0; i < N; ++i) {
      if (first + i >= experts || uint32_t(batch.at[i]) >= rows) batch.at[i] = -1;
    }
    return batch;
  }

  // The rows that no token fills are shared out among the tokens, to be zeroed.
  MK_DEVICE int64_t first_unfilled(int64_t token) const {
    return int64_t(uint32_t(of(token)[total_count])) + token;
  }
};

// Writes the lists. The threads of a token each take a stretch of the experts.
template <class S>
struct ListPlaces : RowKernel<S> {
  static_assert(S::threads <= lanes, "the counts are added by shuffles");

  struct Params {
    Grid grid;
    const uint8_t* routed;  // [tokens, experts]
    const int32_t* ends;    // [experts, tokens]: the running count of routed pairs
    int32_t* lists;
    int64_t* sources;  // for each row, its pair's place in `routed`
    int64_t experts, rows;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Group<S> group(p.grid, shared, block);
    const int64_t token = group.own_index(), tokens = p.grid.rows;
    const int share = int(p.experts + S::threads - 1) / S::threads, first = group.member() * share;
    const int end = token >= tokens ? 0 : first + share < p.experts ? first + share : p.experts;
    const int64_t pairs = token * p.experts;

    int count = 0, place = 0;
    for (int expert = first; expert < end; ++expert) count += p.routed[pairs + expert] != 0;
    MK_UNROLL
    for (int distance = 1; distance < S::threads; distance *= 2) {
      const int others = int(shuffle_xor(float(count), distance));
      if (group.member() & distance) place += others;
      count += others;
    }
    if (token >= tokens) return;

    int32_t* list = p.lists + token * (Places::header + p.experts);
    if (group.member() == 0) {
      list[Places::own_count] = count;
      list[Places::total_count] = p.ends[tokens * p.experts - 1];
    }
    for (int expert = first; expert < end; ++expert) {
      if (expert >= count) list[Places::header + expert] = -1;
      if (!p.routed[pairs + expert]) continue;
      const int32_t row = p.ends[expert * tokens + token] - 1;
      list[Places::header + place++] = row;
      if (row < p.rows) p.sources[row] = pairs + expert;
    }
  }
};

template <class T, class S>
struct SpreadTokens : RowKernel<S> {
  static constexpr int batch = 8;

  struct Params {
    Grid grid;  // of the tokens
    Places places;
    Matrix<T> tokens;
    T* rows;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> token = Group<S>(p.grid, shared, block).own_row();
    if (!token.exists()) return;
    const auto x = token.read(p.tokens[token.index]);
    const int count = p.places.count(token.index);
    const int64_t unfilled = p.places.first_unfilled(token.index);
    int first = 0;
    do {
      const auto rows = p.places.template batch<batch>(token.index, first);
      await_loads();
      MK_UNROLL
      for (const int32_t row : rows.at) {
        if (row < 0) break;
        token.each([&](auto slot)
                       MK_INLINE { token.store(p.rows + row * token.cols, slot, x(slot)); });
      }
    } while ((first += batch) < count);
    for (int64_t row = unfilled; row < p.places.rows; row += p.grid.rows) {
      token.each([&](auto slot) MK_INLINE {
        token.store(p.rows + row * token.cols, slot, Pack<T, S::width>{});
      });
    }
  }
};

template <class T, class S>
struct CollectTokens : RowKernel<S> {
  static constexpr int batch = 4;  // rows in flight
  using Values = typename Row<S>::Values;

  struct Params {
    Grid grid;  // of the tokens
    Places places;
    Matrix<T> rows;
    const float* probs;  // for each row, or null
    T* tokens;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    const Row<S> token = Group<S>(p.grid, shared, block).own_row();
    if (!token.exists()) return;
    const int count = p.places.count(token.index);
    auto sums = token.hold([](auto) MK_INLINE { return Values::all(0); });
    int first = 0;
    do {
      const auto rows = p.places.template batch<batch>(token.index, first);
      typename Row<S>::template Held<Pack<T, S::width>> x[batch];
      Floats<batch> probs;
      MK_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int64_t row = rows.at[i] < 0 ? 0 : rows.at[i];
        x[i] = token.read_if(rows.at[i] >= 0, p.rows[row]);
        probs[i] = p.probs && rows.at[i] >= 0 ? p.probs[row] : 1;
      }
      await_loads();
      MK_UNROLL
      for (int i = 0; i < batch; ++i) {
        token.each([&](auto slot) MK_INLINE {
          sums.at[slot.i] = sums(slot) + x[i](slot).floats() * probs[i];
        });
      }
    } while ((first += batch) < count);
    token.each([&](auto slot)
                   MK_INLINE { token.store(p.tokens + token.offset(), slot, sums(slot)); });
  }
};

// drow = prob * dtoken, and dprob is the dot product of dtoken and the row. A token's gradient is
// read again for each of its rows, from the cache.
template <class T, class S>
struct CollectTokensBackward : RowKernel<S> {
  struct Params {
    Grid grid;  // of the tokens
    Places places;
    Matrix<T> dtokens;
    Matrix<T> rows;
    const float* probs;
    T* drows;
    float* dprobs;
  };

  MK_DEVICE static void run(const Params& p, typename Group<S>::Shared& shared, int64_t block) {
    Group<S> group(p.grid, shared, block);
    const Row<S> token = group.own_row();
    const int64_t listed = token.exists() ? token.index : 0;
    const auto row_at = [&](int entry) MK_INLINE {
      const int32_t row = p.places.template batch<1>(listed, entry).at[0];
      return token.exists() ? row : -1;
    };

    const int entries = longest_list(p, group.stripe());
    int32_t next = row_at(0);
    for (int entry = 0; entry < entries; ++entry) {
      const int64_t row = next;
      next = row_at(entry + 1);
      float dprob = 0;
      if (row >= 0) {
        const float prob = p.probs[row];
        token.each_tile([&](const auto& tile) MK_INLINE {
          const auto dtoken = tile.read(p.dtokens[token.index]), x = tile.read(p.rows[row]);
          await_loads();
          tile.each([&](auto slot) MK_INLINE {
            dprob = (dtoken(slot).floats() * x(slot).floats()).fold(Sum{}, dprob);
            tile.store(p.drows + row * token.cols, slot, dtoken(slot).floats() * prob);
          });
        });
      }
      dprob = group.reduce(Sum{}, dprob);
      if (row >= 0 && group.member() == 0) p.dprobs[row] = dprob;
    }

    if (!token.exists()) return;
    for (int64_t row = p.places.first_unfilled(listed); row < p.places.rows; row += p.grid.rows) {
      token.each([&](auto slot) MK_INLINE {
        token.store(p.drows + row * token.cols, slot, Pack<T, S::width>{});
      });
      if (group.member() == 0) p.dprobs[row] = 0;
    }
  }

 private:
  // Of the block's tokens, since the whole block must join each reduction.
  MK_DEVICE static int longest_list(const Params& p, int64_t stripe) {
    int longest = 0;
    MK_UNROLL
    for (int id = 0; id < S::groups; ++id) {
      const int64_t token = stripe * S::groups + id;
      const int count = p.places.count(token < p.grid.rows ? token : p.grid.rows - 1);
      longest = count > longest ? count : longest;
    }
    return longest;
  }
};

}  // namespace mk
