// How FM pooling lays rows, fields and columns over registers and lanes. A tile is N independent
// sums, to hide their latency, which each take a vector at every step through the fields.
#pragma once

#include "fields.h"
#include "lanes.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// A step is a field. The sums are one vector from each of N rows, or, where that reads memory more
// nearly in order, N vectors of one row.
template <class T, int N, bool kAcrossRows, bool kMasked, class Extent>
struct FmTile {
  using A = Wide<T>;
  static constexpr int kCount = N;

  // Where each sum's vector is, in an array with the given row stride.
  template <class U>
  INLINE Strided<U> in(Strided<U> rows) const {
    return {rows[row] + k, kAcrossRows ? rows.stride : kLanes<A>};
  }

  INLINE Vec<A> masked(Vec<A> value, int n, int64_t field) const {
    if constexpr (kMasked) return keep_if(value, presence[kAcrossRows ? n : 0][field]);
    else return value;
  }

  INLINE Vec<A> get(int n, int64_t field) const {
    const auto vectors = in(Strided<const T>{static_cast<const T*>(e.data), e.row_stride});
    return masked(load(vectors[n] + field * e.field_stride, extent), n, field);
  }

  INLINE void put(T* row_start, int n, int64_t field, int64_t width, Vec<A> value) const {
    store(row_start + field * width, masked(value, n, field), extent);
  }

  // A lane has seen every field, so there is nothing to take from the others.
  INLINE Vec<A> pooled(Vec<A>, Vec<A> pairs) const { return pairs; }
  INLINE Vec<A> other_lanes(Vec<A>) const { return Vec<A>{}; }
  INLINE Vec<A> spread(Vec<A> columns) const { return columns; }

  Fields e;
  Strided<Presence<A>> presence;
  int64_t steps, row, k;
  Extent extent;
};

// Short, dense embeddings go side by side, a power of two of them in a vector.
template <class A>
struct FieldGroup {
  // A doubling costs about as much as three steps.
  static int size_for(const FmInputs& p) {
    int size = 1;
    if (p.embeddings.field_stride != p.width) return size;
    while (2 * size * p.width <= kLanes<A> && 6 * size <= p.fields) size *= 2;
    return size;
  }

  INLINE explicit FieldGroup(const FmInputs& p)
      : size(size_for(p)), width(p.width), row_width(p.fields * p.width) {
    for (int lane = 0; lane < size * width; ++lane) {
      field[lane] = lane / width;
      column[lane] = lane % width;
    }
  }

  // Swaps each field's lanes with those of the field whose number differs in `bit`.
  INLINE IntVec<A> partner(int bit) const { return (field ^ bit) * width + column; }

  int size, width;
  int64_t row_width;
  IntVec<A> field = {}, column = {};  // of each lane
};

// A step is a group of fields, in each of N rows.
template <class T, int N, bool kMasked>
struct FmGroupTile : FmTile<T, N, true, kMasked, Part> {
  using A = Wide<T>;

  INLINE Vec<A> get(int n, int64_t step) const {
    const T* row = static_cast<const T*>(this->e.data) + (this->row + n) * this->e.row_stride;
    Vec<A> value;
    at(step, [&](int64_t i, auto extent) INLINE_LAMBDA { value = load(row + i, extent); });
    return masked(value, n, step);
  }

  INLINE void put(T* row_start, int n, int64_t step, int64_t, Vec<A> value) const {
    value = masked(value, n, step);
    at(step, [&](int64_t i, auto extent) INLINE_LAMBDA { store(row_start + i, value, extent); });
  }

  // Two sets of fields join as: their own pairs, plus the product of their totals.
  INLINE Vec<A> pooled(Vec<A> total, Vec<A> pairs) const {
    for (int bit = 1; bit < group.size; bit *= 2) {
      const Vec<A> other = permute(total, group.partner(bit));
      pairs += permute(pairs, group.partner(bit)) + total * other;
      total += other;
    }
    return pairs;
  }

  INLINE Vec<A> other_lanes(Vec<A> total) const {
    Vec<A> others = {};
    for (int bit = 1; bit < group.size; bit *= 2) {
      others += permute(total + others, group.partner(bit));
    }
    return others;
  }

  INLINE Vec<A> spread(Vec<A> columns) const { return permute(columns, group.column); }

  INLINE Vec<A> masked(Vec<A> value, int n, int64_t step) const {
    if constexpr (!kMasked) return value;
    const auto own = read<IntVec<A>>(this->presence[n] + step * group.size);
    return (Vec<A>)((IntVec<A>)value & permute(own, group.field));
  }

  template <class Body>
  INLINE void at(int64_t step, Body body) const {
    const int64_t lanes = group.size * group.width, first = step * lanes;
    const int count = std::min(lanes, group.row_width - first);
    if (count == kLanes<A>) body(first, Whole{});
    else body(first, Part{count});
  }

  const FieldGroup<A>& group;
};

template <class T, bool kMasked, class Body>
NOINLINE void for_each_group_tile(const FmInputs p, int64_t begin, int64_t end,
                                  Presence<Wide<T>>* scratch, const Body body) {
  using A = Wide<T>;
  const FieldGroup<A> group(p);
  const int64_t steps = ceil_div(p.fields, group.size);
  for_each_tile<kTileRows<A>>(begin, end, [&](auto rows, int64_t row) INLINE_LAMBDA {
    constexpr int R = decltype(rows)::value;
    if constexpr (kMasked) read_presence<A>(p, row, R, scratch);
    body(FmGroupTile<T, R, kMasked>{
        {p.embeddings, {scratch, p.fields}, steps, row, 0, Part{group.width}}, group});
  });
}

template <class T, bool kMasked, class Body>
NOINLINE void for_each_fm_tile(const FmInputs p, int64_t begin, int64_t end,
                               Presence<Wide<T>>* scratch, const Body body) {
  using A = Wide<T>;
  constexpr int N = kTileRows<A>;
  if (FieldGroup<A>::size_for(p) > 1) {
    return for_each_group_tile<T, kMasked>(p, begin, end, scratch, body);
  }
  const Strided<Presence<A>> presence{scratch, p.fields};
  if (p.width >= N * kLanes<A>) {
    for (int64_t row = begin; row < end; ++row) {
      if constexpr (kMasked) read_presence<A>(p, row, 1, scratch);
      for_each_group<A, N>(p.width, [&](auto n, int64_t k, auto extent) INLINE_LAMBDA {
        body(FmTile<T, n(), false, kMasked, decltype(extent)>{p.embeddings, presence, p.fields, row,
                                                              k, extent});
      });
    }
    return;
  }
  for_each_tile<N>(begin, end, [&](auto rows, int64_t row) INLINE_LAMBDA {
    constexpr int R = decltype(rows)::value;
    if constexpr (kMasked) read_presence<A>(p, row, R, scratch);
    for_each_vector<A>(0, p.width, [&](int64_t k, auto extent) INLINE_LAMBDA {
      body(FmTile<T, R, true, kMasked, decltype(extent)>{p.embeddings, presence, p.fields, row, k,
                                                         extent});
    });
  });
}

// Calls make_body(task)(tile) over the batch.
template <class T, class MakeBody>
void run_fm_tiles(const FmInputs& p, const Tasks& tasks, MakeBody make_body) {
  using A = Wide<T>;
  const auto presence =
      tasks.make<Buffer<Presence<A>>>(p.embeddings.mask ? kTileRows<A> * p.fields + kLanes<A> : 0);
  tasks.run([&](int64_t task, int64_t begin, int64_t end) {
    Presence<A>* scratch = presence[task].data();
    if (scratch) for_each_fm_tile<T, true>(p, begin, end, scratch, make_body(task));
    else for_each_fm_tile<T, false>(p, begin, end, scratch, make_body(task));
  });
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
