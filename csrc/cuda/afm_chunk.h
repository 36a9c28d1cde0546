// What AFM's forward and backward share. A block works on a chunk of rows at a time, and treats the
// chunk's pairs as one flat list, so that neither F = 3 nor F = 200 leaves threads idle.
#pragma once

#include "fields.h"
#include "launch.h"

namespace crosskern::cuda {

// A slot is one field of one row of the chunk.
struct alignas(4) Slots {
  uint16_t first, second;
};

template <class A>
struct ChunkShape {
  ChunkShape(const AfmInputs& p, int64_t preferred_pairs, Plan& plan)
      : fields(p.fields), pairs(pair_count(p.fields)), quads(quad_count(p.width)) {
    // An odd stride keeps neighbouring slots out of each other's banks.
    stride = quads | 1;
    const int64_t fitting_rows = (16 << 10) / (p.fields * stride * sizeof(Quad<A>));
    const int64_t even_rows = ceil_div(p.rows, 2 * processor_count());
    rows = std::max<int64_t>(1, std::min({preferred_pairs / pairs, fitting_rows, even_rows}));
    count = ceil_div(p.rows, rows);
    e = plan.reserve<Quad<A>>(rows * fields * stride);
    slots = plan.reserve<Slots>(capacity());
    present = plan.reserve<bool>(p.embeddings.mask ? rows * fields : 0);
  }

  constexpr int64_t capacity() const { return int64_t{rows} * pairs; }

  int fields, pairs, quads, rows;
  int64_t stride, count;
  Region<Quad<A>> e;
  Region<Slots> slots;
  Region<bool> present;
};

template <class A>
struct Chunk {
  // The first read_rows() has the barrier that this needs.
  DEVICE Chunk(Workspace workspace, const ChunkShape<A>& shape)
      : e(workspace[shape.e]),
        slots(workspace[shape.slots]),
        present(workspace[shape.present]),
        stride(shape.stride) {
    const int fields = shape.fields;
    for (int slot = threadIdx.x; slot < shape.rows * fields; slot += kThreads) {
      const int i = slot % fields;
      Slots* own = slots + slot / fields * shape.pairs + pair_index(i, i + 1, fields);
      for (int j = 1; i + j < fields; ++j) own[j - 1] = {uint16_t(slot), uint16_t(slot + j)};
    }
  }

  // Widens the embeddings, with zeros for padding and for absent fields.
  template <class T>
  DEVICE void read_rows(const AfmInputs& p, const ChunkShape<A>& shape, int64_t first,
                        int rows) const {
    Team::of(shape.quads).each(rows * shape.fields, [&](int slot, int lane) {
      const int row = slot / shape.fields, field = slot % shape.fields;
      const bool is_present = Presence(p, first + row)[field];
      if (p.embeddings.mask && lane == 0) present[slot] = is_present;
      for (int k = lane; k < shape.quads; k += kThreads) {
        (*this)[slot][k] =
            is_present ? load(field_of<T>(p, first + row, field), k, p.width) : Quad<A>{};
      }
    });
    __syncthreads();
  }

  DEVICE Quad<A>* operator[](int slot) const { return e + slot * stride; }
  DEVICE Quad<A> z(Slots pair, int k) const {
    return (*this)[pair.first][k] * (*this)[pair.second][k];
  }

  Quad<A>* e;
  Slots* slots;
  bool* present;
  int64_t stride;
};

// As staged, for each plane of 16 units: a quad per unit for each quad of K, and then one per unit
// that holds its bias and its score. Backward takes W times the score.
template <class T>
struct AfmWeights {
  using A = Wide<T>;
  using Item = Quad<A>;

  constexpr int64_t plane_size() const { return (quad_count(width) + 1) * kUnitsPerPlane; }
  constexpr int64_t size() const { return bit_planes(units) * plane_size(); }
  int64_t blocks() const { return ceil_div(size(), kThreads); }

  DEVICE void fill(Item* target, int64_t block, int64_t blocks) const {
    for (int64_t i = block * kThreads + threadIdx.x; i < size(); i += blocks * kThreads) {
      const int64_t t = i / plane_size() * kUnitsPerPlane + i % kUnitsPerPlane;
      const int64_t k = i % plane_size() / kUnitsPerPlane;
      Item item = {};
      if (t < units) {
        const A own_score = A(static_cast<const T*>(score)[t]);
        if (k < quad_count(width)) {
          item = (times_score ? own_score : A{1}) * load(row_of<T>({weight, width}, t), k, width);
        } else {
          item = {bias ? A(static_cast<const T*>(bias)[t]) : A{0}, own_score};
        }
      }
      target[i] = item;
    }
  }

  const void *weight, *bias, *score;
  int64_t units, width;
  bool times_score;
};

// 0 or 1 / (1 - p), by a pair's number in the batch. Everything is kept without dropout.
template <class A>
class DropoutFactors {
 public:
  DEVICE explicit DropoutFactors(const AfmInputs& p)
      : dropout_(p.seed ? *p.seed : 0, p.dropout_p), scale_(dropout_.scale()), is_on_(p.seed) {}

  DEVICE A operator[](int64_t pair) const {
    return !is_on_ || dropout_.keeps(pair, pair >> 32) ? scale_ : 0;
  }

 private:
  Dropout dropout_;
  A scale_;
  bool is_on_;
};

}  // namespace crosskern::cuda
