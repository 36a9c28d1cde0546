// What AFM's forward and backward share. Both work on a chunk of rows at a time, and treat the
// chunk's pairs as one flat list, so that neither B = 1 nor F = 3 leaves lanes or registers idle.
#pragma once

#include "fields.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// Pairs are scored in blocks of this many: a multiple of every tile height and lane count.
constexpr int kBlockPairs = 48;

// Where a pair's two fields are, in a slice of a Chunk.
struct PairOffsets {
  uint32_t first, second;
};

template <class A>
struct ChunkShape {
  // `passes` is how often each slice of a chunk is walked before the next.
  ChunkShape(const AfmInputs& p, int64_t rows_per_task, int64_t passes = 1)
      : fields(p.fields),
        pairs(pair_count(p.fields)),
        width(p.width),
        slices(ceil_div(p.width, kLanes<A>)),
        rows(std::min(rows_per_task, preferred_rows(passes))),
        capacity(round_up(rows * pairs, kBlockPairs) + kLanes<A>),
        offsets(capacity) {
    for (int64_t row = 0; row < rows; ++row) {
      const uint32_t begin = row * fields, end = begin + fields;
      for (uint32_t i = begin; i < end; ++i) {
        PairOffsets* next = &offsets[row * pairs] + pair_index(i - begin, i - begin + 1, fields);
        for (uint32_t j = i + 1; j < end; ++j) *next++ = {i * kLanes<A>, j * kLanes<A>};
      }
    }
    std::fill(&offsets[rows * pairs], offsets.data() + capacity, PairOffsets{});
  }

  // Enough pairs to pay for a chunk's set-up, while its embeddings stay in cache. With several
  // passes, each has a set-up of its own and the second-level cache is near enough.
  int64_t preferred_rows(int64_t passes) const {
    constexpr int64_t kPairs = 512, kEmbeddingBytes = 36 << 10, kMostPairs = 1 << 15;
    if (pairs > kMostPairs) return 1;
    const int64_t row_bytes = fields * std::max<int64_t>(slices, 1) * kVectorBytes;
    const int64_t cached_rows = ceil_div(kEmbeddingBytes * std::min<int64_t>(passes, 6), row_bytes);
    return round_up(std::min(ceil_div(kPairs, pairs), cached_rows), kTileRows<A>);
  }

  int64_t fields, pairs, width;
  int64_t slices;    // vectors in an embedding
  int64_t rows;      // in a full chunk
  int64_t capacity;  // of an array with an entry per pair, with room for whole vectors to overrun
  Buffer<PairOffsets> offsets;
};

// Vectors of K values, widened and padded with zeros. Slice s holds vector s of every slot.
template <class A>
class Slices {
 public:
  // An odd stride keeps the slices out of each other's cache sets.
  Slices(int64_t slots, int64_t slices)
      : stride_((slots | 1) * kLanes<A>), values_(slices * stride_) {}

  INLINE Strided<A> slices() const { return {values_.data(), stride_}; }
  INLINE A* operator[](int64_t slice) const { return slices()[slice]; }

  // Fills `count` slots from `first` on. `presence` has an entry per slot, or is null.
  template <class T>
  INLINE void fill(int64_t first, int64_t count, Strided<const T> source, int64_t width,
                   const Presence<A>* presence) const {
    const auto target = slices();
    each(first, count, width, presence,
         [=](int64_t slot, int64_t k, auto extent, Presence<A> keep) INLINE_LAMBDA {
           store(target[size_t(k) / kLanes<A>] + slot * kLanes<A>,
                 keep_if(load(source[slot - first] + k, extent), keep));
         });
  }

  template <class T>
  NOINLINE void drain(int64_t count, Strided<T> target, int64_t width,
                      const Presence<A>* presence) const {
    const auto source = slices();
    each(0, count, width, presence,
         [=](int64_t slot, int64_t k, auto extent, Presence<A> keep) INLINE_LAMBDA {
           store(target[slot] + k,
                 keep_if(load(source[size_t(k) / kLanes<A>] + slot * kLanes<A>), keep), extent);
         });
  }

 private:
  // Long embeddings go in memory order. Short ones would leave that inner loop too short.
  template <class Body>
  static INLINE void each(int64_t first, int64_t count, int64_t width, const Presence<A>* presence,
                          Body body) {
    const auto visit = [=](int64_t slot, int64_t k, auto extent)
                           INLINE_LAMBDA { body(slot, k, extent, presence ? presence[slot] : -1); };
    if (width <= 2 * kLanes<A>) {
      return for_each_vector<A>(0, width, [=](int64_t k, auto extent) INLINE_LAMBDA {
        for (int64_t slot = first; slot < first + count; ++slot) visit(slot, k, extent);
      });
    }
    for (int64_t slot = first; slot < first + count; ++slot) {
      for_each_vector<A>(0, width,
                         [=](int64_t k, auto extent) INLINE_LAMBDA { visit(slot, k, extent); });
    }
  }

  int64_t stride_;
  Buffer<A> values_;
};

// The embeddings of a chunk, a slot per row and field, with absent fields set to zero.
template <class A>
struct Chunk {
  Chunk(const AfmInputs& p, const ChunkShape<A>& shape)
      : e(shape.rows * shape.fields, shape.slices),
        presence(p.embeddings.mask ? shape.rows * shape.fields + kLanes<A> : 0) {
    presence.clear();
  }

  template <class T>
  NOINLINE void read_rows(const AfmInputs& p, int64_t first_row, int64_t rows) const {
    const int64_t fields = p.fields, width = p.width;
    if (p.embeddings.mask) read_presence<A>(p, first_row, rows, presence.data());
    if (p.embeddings.row_stride == fields * p.embeddings.field_stride) {
      return e.fill(0, rows * fields, fields_of<T>(p, first_row), width, presence.data());
    }
    for (int64_t row = 0; row < rows; ++row) {
      e.fill(row * fields, fields, fields_of<T>(p, first_row + row), width, presence.data());
    }
  }

  Slices<A> e;
  Buffer<Presence<A>> presence;
};

// out = in * (0 or 1 / (1 - p)), for `count` pairs from number `first` of the batch on.
template <class A>
NOINLINE void apply_dropout(const AfmInputs& p, int64_t first, int64_t count, const A* in, A* out) {
  const Dropout dropout(*p.seed, p.dropout_p);
  const A scale = dropout.scale();
  // In 32-bit halves, so that the compiler vectorises the loop at full width.
  const uint32_t first_low = first, first_high = first >> 32;
  uint32_t low = first_low;
  for (int64_t i = 0; i < count; ++i, ++low) {
    const uint32_t high = first_high + (low < first_low);
    out[i] = in[i] * (scale * A(int32_t{dropout.keeps(low, high)}));
  }
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
