// One thread's share of one row. Kernels are passes over a Row, and so serve every tier unchanged.
//
// Vector i of thread t is number i * threads + t of the row, so a warp's accesses are contiguous.
// A ragged row is shifted left to the vector boundary of the (contiguous) output before it: at an
// odd width only the first and the last vector of a row are then accessed element by element.
#pragma once

#include "common/schedule.h"
#include "common/vector.h"

namespace mk {

template <class S>
class Row {
 public:
  using Index = typename S::Index;
  using Values = Floats<S::width>;
  template <class T>
  using Packed = Pack<T, S::width>;

  // One of this thread's vectors. `col` is its first column: negative before a ragged row's start.
  struct Slot {
    int i;
    Index col;
  };

  // A value for each slot, in registers.
  template <class T>
  struct Held {
    T at[S::vectors];
    MK_DEVICE const T& operator()(Slot slot) const { return at[slot.i]; }
  };

  int64_t index;
  Index cols;   // 0 past the last row: such a group touches nothing but still joins reductions
  Index first;  // this thread's first column

  MK_DEVICE bool exists() const { return cols > 0; }

  // Calls visit(slot) for each of this thread's vectors that overlaps the row.
  template <class F>
  MK_DEVICE void each(F visit) const {
    if constexpr (S::tier == streamed) {
      for (Index col = first; col < cols; col += stride) visit(Slot{0, col});
    } else {
      MK_UNROLL
      for (int i = 0; i < S::vectors; ++i) {
        if (slot(i).col < cols) visit(slot(i));
      }
    }
  }

  // Walks a streamed row in pieces that fit in registers, for kernels that need only one pass.
  template <class F>
  MK_DEVICE void each_tile(F visit) const {
    for (Index col = first; col < cols; col += S::tile_cols) {
      visit(Row<typename S::Tile>{index, cols, col});
    }
  }

  // A function of the slot: computed now and kept if the row fits in registers, else at each use.
  template <class F>
  MK_DEVICE auto hold(F compute) const {
    if constexpr (S::tier == streamed) {
      return compute;
    } else {
      Held<decltype(compute(Slot{}))> held;
      MK_UNROLL
      for (int i = 0; i < S::vectors; ++i) held.at[i] = compute(slot(i));
      return held;
    }
  }

  // The same, for values that only `each` will ask for: slots past the row cost nothing.
  template <class F>
  MK_DEVICE auto hold_each(F compute) const {
    if constexpr (S::tier == streamed) {
      return compute;
    } else {
      Held<decltype(compute(Slot{}))> held;
      each([&](Slot slot) MK_INLINE { held.at[slot.i] = compute(slot); });
      return held;
    }
  }

  // Holds the row that starts at `data`. All its loads are in flight before the first is used.
  template <class T>
  MK_DEVICE auto read(const T* data) const {
    return hold([*this, data](Slot slot) MK_INLINE { return load(data, slot); });
  }

  // For a tensor that may be absent, and then reads as zero.
  template <class T>
  MK_DEVICE auto read_if(bool present, const T* data) const {
    return up_to(present ? cols : -S::width).read(data);  // such a row ends before every slot
  }

  // For a parameter that may be absent. It is in the cache, so it is loaded at each use, which
  // saves registers, unless those loads would then wait for the row's stores.
  template <class T>
  MK_DEVICE auto read_parameter(const T* data) const {
    if constexpr (loads_wait_for_stores && !S::ragged && S::vectors * sizeof(Packed<T>) <= 64) {
      return read_if(data, data);
    } else {
      return [*this, data](Slot slot) MK_INLINE { return load_or_zero(data, slot); };
    }
  }

  // Columns outside the row read as zero. `step` is the distance between columns.
  template <class T>
  MK_DEVICE Packed<T> load(const T* data, Slot slot, int64_t step = 1) const {
    Packed<T> pack{};
    if (whole(data, slot) && (!S::ragged || step == 1)) {
      pack = *in_global(reinterpret_cast<const Packed<T>*>(data + slot.col));
    } else if (S::ragged && slot.col < cols) {
      using Bits = typename Packed<T>::Bits;
      const Bits* source = in_global(reinterpret_cast<const Bits*>(data) + slot.col * step);
      uint32_t elements[S::width];
      MK_UNROLL
      for (int j = 0; j < S::width; ++j) elements[j] = inside(slot.col + j) ? source[j * step] : 0;
      MK_UNROLL
      for (int j = 0; j < S::width; ++j) pack.insert(j, elements[j]);
    }
    return pack;
  }

  // For a parameter that may be absent.
  template <class T>
  MK_DEVICE Packed<T> load_or_zero(const T* data, Slot slot) const {
    return data ? load(data, slot) : Packed<T>{};
  }

  template <class T>
  MK_DEVICE void store(T* data, Slot slot, const Packed<T>& pack) const {
    if (whole(data, slot)) {
      store_whole(reinterpret_cast<Packed<T>*>(data + slot.col), pack);
    } else if (S::ragged) {
      auto* elements = in_global(reinterpret_cast<typename Packed<T>::Bits*>(data) + slot.col);
      MK_UNROLL
      for (int j = 0; j < S::width; ++j) {
        if (inside(slot.col + j)) elements[j] = pack.bits(j);
      }
    }
  }

  template <class T>
  MK_DEVICE void store(T* data, Slot slot, const Values& values) const {
    store(data, slot, Packed<T>::round(values));
  }

  // Replaces the elements that lie outside the row, in a slot that `each` visits.
  MK_DEVICE Values clip(const Values& values, Slot slot, float fill) const {
    return S::ragged ? clip_anywhere(values, slot, fill) : values;
  }

  // The same, for a row that `up_to` may have ended inside a vector.
  MK_DEVICE Values clip_anywhere(const Values& values, Slot slot, float fill) const {
    if (interior(slot)) return values;
    return Values::from([&](int j) MK_INLINE { return inside(slot.col + j) ? values[j] : fill; });
  }

  // The same row, ending early. Unless it is ragged, its last vector is still accessed whole.
  MK_DEVICE Row up_to(Index end) const { return {index, end, first}; }

  // The same, but going on to the end of that vector, which can then be loaded whole.
  MK_DEVICE Row up_to_vector(Index end) const {
    if constexpr (!S::ragged) return up_to(end);
    const Index boundary = end + ((first - end) & (S::width - 1));
    return up_to(boundary < cols ? boundary : cols);
  }

  // Where this row starts in a contiguous tensor.
  MK_DEVICE int64_t offset() const { return index * cols; }

 private:
  static constexpr int stride = S::threads * S::width;

  MK_DEVICE Slot slot(int i) const { return {i, first + i * stride}; }
  MK_DEVICE bool inside(Index col) const { return (!S::ragged || col >= 0) && col < cols; }
  MK_DEVICE bool interior(Slot slot) const {
    return (!S::ragged || slot.col >= 0) && slot.col + S::width <= cols;
  }

  template <class T>
  MK_DEVICE bool whole(const T* data, Slot slot) const {
    if constexpr (!S::ragged) return slot.col < cols;
    // Slots are whole vectors apart, so one test of the first serves them all.
    const uintptr_t address = reinterpret_cast<uintptr_t>(data) + first * sizeof(T);
    return interior(slot) && address % alignof(Packed<T>) == 0;
  }
};

}  // namespace mk
