// FM pooling.  e: (B, F, K);  out: (B, K);  F >= 2
//
//   out = sum_j e_j (sum_(i<j) e_i)      de_j = g (sum_(i<j) e_i + sum_(i>j) e_i)
//
// Neither subtracts e_j from a total, which would cancel when one field is much larger.
#pragma once

#include "fields.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// N independent sums over the fields, to hide their latency: one vector from each of N rows, or,
// where that reads memory more nearly in order, N vectors of one row.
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

  Fields e;
  Strided<Presence<A>> presence;
  int64_t row, k;
  Extent extent;
};

template <class T, bool kMasked, class Body>
NOINLINE void for_each_fm_tile(const FmInputs p, int64_t begin, int64_t end,
                               Presence<Wide<T>>* scratch, const Body body) {
  using A = Wide<T>;
  constexpr int N = kTileRows<A>;
  const Strided<Presence<A>> presence{scratch, p.fields};
  if (p.width >= N * kLanes<A>) {
    for (int64_t row = begin; row < end; ++row) {
      if constexpr (kMasked) read_presence<A>(p, row, 1, scratch);
      for_each_group<A, N>(p.width, [&](auto n, int64_t k, auto extent) INLINE_LAMBDA {
        body(FmTile<T, n(), false, kMasked, decltype(extent)>{p.embeddings, presence, row, k,
                                                              extent});
      });
    }
    return;
  }
  for_each_tile<N>(begin, end, [&](auto rows, int64_t row) INLINE_LAMBDA {
    constexpr int R = decltype(rows)::value;
    if constexpr (kMasked) read_presence<A>(p, row, R, scratch);
    for_each_vector<A>(0, p.width, [&](int64_t k, auto extent) INLINE_LAMBDA {
      body(FmTile<T, R, true, kMasked, decltype(extent)>{p.embeddings, presence, row, k, extent});
    });
  });
}

// Calls make_body(task)(tile) over the batch.
template <class T, class MakeBody>
void run_fm_tiles(const FmInputs& p, const Tasks& tasks, MakeBody make_body) {
  using A = Wide<T>;
  const auto presence =
      tasks.make<Buffer<Presence<A>>>(p.embeddings.mask ? kTileRows<A> * p.fields : 0);
  tasks.run([&](int64_t task, int64_t begin, int64_t end) {
    Presence<A>* scratch = presence[task].data();
    if (scratch) for_each_fm_tile<T, true>(p, begin, end, scratch, make_body(task));
    else for_each_fm_tile<T, false>(p, begin, end, scratch, make_body(task));
  });
}

template <class T>
class FmForwardKernel {
  using A = Wide<T>;

 public:
  explicit FmForwardKernel(const FmForward& p) : p_(p) {}

  void run() const {
    const Tasks tasks(p_.rows, 3 * p_.fields * ceil_div(p_.width, kLanes<A>));
    run_fm_tiles<T>(p_, tasks,
                    [&](int64_t) { return Body{p_.fields, typed<T>(p_.out, p_.width)}; });
  }

 private:
  struct Body {
    template <class Tile>
    INLINE void operator()(Tile tile) const {
      constexpr int N = Tile::kCount;
      Vec<A> before[N], sum[N];
      UNROLL for (int n = 0; n < N; ++n) before[n] = tile.get(n, 0), sum[n] = Vec<A>{};
      for (int64_t f = 1; f < fields; ++f) {
        UNROLL for (int n = 0; n < N; ++n) {
          const Vec<A> value = tile.get(n, f);
          sum[n] += value * before[n];
          before[n] += value;
        }
      }
      UNROLL for (int n = 0; n < N; ++n) store(tile.in(out)[n], sum[n], tile.extent);
    }

    int64_t fields;
    Strided<T> out;
  };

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
    const auto out = typed<T>(p_.grad_embeddings, p_.fields * p_.width);
    run_fm_tiles<T>(p_, tasks, [&](int64_t task) {
      return Body{p_.fields, p_.width, typed<T>(p_.grad), out, later[task].data()};
    });
  }

 private:
  struct Body {
    template <class Tile>
    INLINE void operator()(Tile tile) const {
      constexpr int N = Tile::kCount, W = kLanes<A>;
      Vec<A> sum[N], g[N];
      UNROLL for (int n = 0; n < N; ++n) sum[n] = Vec<A>{};
      for (int64_t f = fields - 1; f >= 0; --f) {
        UNROLL for (int n = 0; n < N; ++n) {
          store(later + (f * N + n) * W, sum[n]);
          sum[n] += tile.get(n, f);
        }
      }
      UNROLL for (int n = 0; n < N; ++n) {
        sum[n] = Vec<A>{};
        g[n] = load(tile.in(grad)[n], tile.extent);
      }
      for (int64_t f = 0; f < fields; ++f) {
        UNROLL for (int n = 0; n < N; ++n) {
          const Vec<A> others = sum[n] + load(later + (f * N + n) * W);
          sum[n] += tile.get(n, f);
          // The hardware does not foresee these scattered stores.
          prefetch(tile.in(out)[n] + f * width + kTileRows<A> * out.stride);
          store(tile.in(out)[n] + f * width, tile.masked(g[n] * others, n, f), tile.extent);
        }
      }
    }

    int64_t fields, width;
    Strided<const T> grad;
    Strided<T> out;
    A* later;  // the sum of the fields after each one
  };

  const FmBackward& p_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
