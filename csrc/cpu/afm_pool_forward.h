// AFM pooling, forward.  e: (B, F, K);  out: (B, K);  F >= 2
//
//   z = e_i e_j for i < j    s = score . relu(W z + bias)    a = softmax(s)    out = sum r a z
//
// r is the dropout factor.
#pragma once

#include "afm_scores.h"
#include "afm_softmax.h"

namespace crosskern::cpu::CROSSKERN_ISA {

template <class T>
class AfmForwardKernel {
  using A = Wide<T>;
  static constexpr int W = kLanes<A>;

  struct Workspace : Chunk<A> {
    Workspace(const AfmForward& p, const ChunkShape<A>& shape)
        : Chunk<A>(p, shape),
          z(shape.slices * kBlockPairs * W),
          scores(shape.capacity),
          scratch(shape.capacity),
          bits(p.relu_bits ? bit_planes(p.units) * shape.capacity : 0) {}

    Buffer<A> z, scores, scratch;
    Buffer<uint16_t> bits;
  };

 public:
  explicit AfmForwardKernel(const AfmForward& p)
      : p_(p),
        tasks_(p.rows, pair_count(p.fields) * ((p.width + 4) * ceil_div(p.units + 1, W) + 8) / 2),
        shape_(p, tasks_.rows_per_task()),
        network_(p) {
    network_.template pack<T>(p);
  }

  void run() const {
    const auto workspaces = tasks_.make<Workspace>(p_, shape_);
    tasks_.run([&](int64_t task, int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; row += shape_.rows) {
        run_chunk(workspaces[task], row, std::min(shape_.rows, end - row));
      }
    });
  }

 private:
  void run_chunk(const Workspace& work, int64_t first_row, int64_t rows) const {
    const int64_t pairs = shape_.pairs, first = first_row * pairs, count = rows * pairs;
    const Strided<uint16_t> bits{work.bits.data(), shape_.capacity};
    A* a = work.scores.data();

    work.template read_rows<T>(p_, first_row, rows);
    network_.score(shape_, work.e, count, work.z.data(), a, bits);
    if (p_.embeddings.mask) {
      mask_scores(work.presence.data(), rows, p_.fields, a,
                  reinterpret_cast<Presence<A>*>(work.scratch.data()));
    }
    softmax(rows, pairs, a, work.scratch.data());

    if (p_.attention) std::copy_n(a, count, static_cast<A*>(p_.attention) + first);
    for (int64_t plane = 0; p_.relu_bits && plane < bit_planes(p_.units); ++plane) {
      std::copy_n(bits[plane], count, p_.relu_bits + plane * p_.rows * pairs + first);
    }
    if (p_.seed) apply_dropout(p_, first, count, a, a);
    pool(work.e, a, rows, typed<T>(p_.out, p_.width).from(first_row));
  }

  NOINLINE void pool(const Slices<A>& e, const A* a, int64_t rows, Strided<T> out) const {
    const int64_t fields = shape_.fields, pairs = shape_.pairs, width = shape_.width;
    for_each_tile<kTileRows<A>>(0, rows, [&](auto tile_rows, int64_t row) INLINE_LAMBDA {
      constexpr int R = decltype(tile_rows)::value;
      for_each_vector<A>(0, width, [&](int64_t k, auto extent) INLINE_LAMBDA {
        Vec<A> sums[R];
        pool_slice(Strided<const A>{e[k / W], fields * W}.from(row), {a + row * pairs, pairs},
                   fields, sums);
        UNROLL for (int r = 0; r < R; ++r) store(out[row + r] + k, sums[r], extent);
      });
    });
  }

  // As sum_i e_i (sum_(j>i) a_ij e_j): one multiply-add a pair, and no sum longer than F.
  template <int R>
  static INLINE void pool_slice(Strided<const A> e, Strided<const A> a, int64_t fields,
                                Vec<A> (&sums)[R]) {
    UNROLL for (int r = 0; r < R; ++r) sums[r] = Vec<A>{};
    for (int64_t i = 0, pair = 0; i + 1 < fields; ++i) {
      Vec<A> partners[R];
      UNROLL for (int r = 0; r < R; ++r) partners[r] = Vec<A>{};
      for (int64_t j = i + 1; j < fields; ++j, ++pair) {
        UNROLL for (int r = 0; r < R; ++r) partners[r] += a[r][pair] * load(e[r] + j * W);
      }
      UNROLL for (int r = 0; r < R; ++r) sums[r] += partners[r] * load(e[r] + i * W);
    }
  }

  const AfmForward& p_;
  Tasks tasks_;
  ChunkShape<A> shape_;
  AttentionNetwork<A> network_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
