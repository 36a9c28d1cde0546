// FM pooling.  e: (B, F, K);  out: (B, K);  F >= 2
//
//   out = sum_j e_j (sum_(i<j) e_i)      de_j = g (sum_(i<j) e_i + sum_(i>j) e_i)
//
// Neither subtracts e_j from a total, which would cancel when one field is much larger.
#pragma once

#include "fields.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// The embeddings of a tile of rows.
template <class T, bool kMasked>
class FmTile {
  using A = Wide<T>;

 public:
  INLINE FmTile(const FmInputs& p, int64_t row, int rows, Presence<A>* presence)
      : first_(fields_of<T>(p, row)),
        row_stride_(p.embeddings.row_stride),
        presence_{presence, p.fields} {
    if constexpr (kMasked) read_presence<A>(p, row, rows, presence);
  }

  INLINE Vec<A> masked(Vec<A> value, int r, int64_t field) const {
    if constexpr (kMasked) return keep_if(value, presence_[r][field]);
    else return value;
  }

  template <class Extent>
  INLINE Vec<A> get(int r, int64_t field, int64_t k, Extent extent) const {
    return masked(load(first_[field] + r * row_stride_ + k, extent), r, field);
  }

 private:
  Strided<const T> first_;
  int64_t row_stride_;
  Strided<Presence<A>> presence_;
};

// Calls body(Int<rows>, tile, row, task) over the batch.
template <class T, class Body>
INLINE void for_each_fm_tile(const FmInputs& p, const Tasks& tasks, Body body) {
  using A = Wide<T>;
  const auto presence =
      tasks.make<Buffer<Presence<A>>>(p.embeddings.mask ? kTileRows<A> * p.fields : 0);
  tasks.run([&](int64_t task, int64_t begin, int64_t end) {
    for_each_tile<kTileRows<A>>(begin, end, [&](auto rows, int64_t row) INLINE_LAMBDA {
      Presence<A>* scratch = presence[task].data();
      if (scratch) body(rows, FmTile<T, true>(p, row, rows, scratch), row, task);
      else body(rows, FmTile<T, false>(p, row, rows, scratch), row, task);
    });
  });
}

template <class T>
class FmForwardKernel {
  using A = Wide<T>;

 public:
  explicit FmForwardKernel(const FmForward& p) : p_(p) {}

  void run() const {
    const Tasks tasks(p_.rows, 3 * p_.fields * ceil_div(p_.width, kLanes<A>));
    for_each_fm_tile<T>(p_, tasks, [&](auto rows, auto e, int64_t row, int64_t) INLINE_LAMBDA {
      tile<rows()>(e, row);
    });
  }

 private:
  template <int R, class Tile>
  INLINE void tile(Tile e, int64_t row) const {
    const int64_t fields = p_.fields;
    const auto out = typed<T>(p_.out, p_.width).from(row);
    for_each_vector<A>(0, p_.width, [&](int64_t k, auto extent) INLINE_LAMBDA {
      Vec<A> before[R], sum[R];
      UNROLL for (int r = 0; r < R; ++r) before[r] = e.get(r, 0, k, extent), sum[r] = Vec<A>{};
      for (int64_t f = 1; f < fields; ++f) {
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec<A> value = e.get(r, f, k, extent);
          sum[r] += value * before[r];
          before[r] += value;
        }
      }
      UNROLL for (int r = 0; r < R; ++r) store(out[r] + k, sum[r], extent);
    });
  }

  const FmForward& p_;
};

template <class T>
class FmBackwardKernel {
  using A = Wide<T>;

 public:
  explicit FmBackwardKernel(const FmBackward& p) : p_(p) {}

  void run() const {
    const Tasks tasks(p_.rows, 6 * p_.fields * ceil_div(p_.width, kLanes<A>));
    const auto later = tasks.make<Buffer<A>>(kTileRows<A> * p_.fields * kLanes<A>);
    for_each_fm_tile<T>(p_, tasks, [&](auto rows, auto e, int64_t row, int64_t task) INLINE_LAMBDA {
      tile<rows()>(e, row, {later[task].data(), kLanes<A>});
    });
  }

 private:
  template <int R, class Tile>
  INLINE void tile(Tile e, int64_t row, Strided<A> later) const {
    const int64_t fields = p_.fields, width = p_.width;
    const auto grad = typed<T>(p_.grad).from(row);
    const auto out = typed<T>(p_.grad_embeddings, fields * width).from(row);
    for_each_vector<A>(0, width, [&](int64_t k, auto extent) INLINE_LAMBDA {
      Vec<A> sum[R], g[R];
      UNROLL for (int r = 0; r < R; ++r) sum[r] = Vec<A>{};
      for (int64_t f = fields - 1; f >= 0; --f) {
        UNROLL for (int r = 0; r < R; ++r) {
          store(later[f * R + r], sum[r]);
          sum[r] += e.get(r, f, k, extent);
        }
      }
      UNROLL for (int r = 0; r < R; ++r) sum[r] = Vec<A>{}, g[r] = load(grad[r] + k, extent);
      for (int64_t f = 0; f < fields; ++f) {
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec<A> others = sum[r] + load(later[f * R + r]);
          sum[r] += e.get(r, f, k, extent);
          store(out[r] + f * width + k, e.masked(g[r] * others, r, f), extent);
        }
      }
    });
  }

  const FmBackward& p_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
