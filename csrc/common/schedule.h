// How a kernel lays threads over rows. The values come from megatron_kernels/backends/schedules/.
#pragma once

#include <type_traits>

#include "common/types.h"

namespace mk {

enum Tier : int {
  resident,  // the whole row stays in registers, so it is read once
  streamed,  // any width: each pass reads the row again, mostly from cache
  tiled,     // the row is cut into tiles that do not depend on each other
};

// A group of `threads` shares a row, and each thread takes `vectors` vectors of `width` elements.
template <Tier Kind, int Threads, int Vectors, int Width, bool Ragged, int Groups,
          int MinBlocks = 1, int SharedSums = 0, bool Prefetch = false>
struct Schedule {
  static constexpr Tier tier = Kind;
  static constexpr int threads = Threads;
  static constexpr int vectors = Vectors;
  static constexpr int width = Width;
  static constexpr bool ragged = Ragged;          // rows may start and end inside a vector
  static constexpr int groups = Groups;           // rows that a block works on at once
  static constexpr int min_blocks = MinBlocks;    // blocks that must fit on one multiprocessor
  static constexpr int shared_sums = SharedSums;  // vectors of column sums kept out of registers
  static constexpr bool prefetch = Prefetch;      // load the next row before working on this one

  static constexpr int block_threads = Threads * Groups;
  static constexpr int tile_cols = Threads * Vectors * Width;

  using Index = std::conditional_t<Kind == resident, int, int64_t>;
  using Tile = Schedule<tiled, Threads, Vectors, Width, Ragged, Groups>;

  static_assert(Threads % lanes == 0 || lanes % Threads == 0, "a group must not straddle a warp");
  static_assert(block_threads % lanes == 0, "a block must be whole warps");
};

}  // namespace mk
