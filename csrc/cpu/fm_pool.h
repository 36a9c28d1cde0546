// FM pooling.  e: (B, F, K);  out: (B, K);  F >= 2
//
//   out = sum_j e_j (sum_(i<j) e_i)      de_j = g (sum_(i<j) e_i + sum_(i>j) e_i)
//
// Neither subtracts e_j from a total, which would cancel when one field is much larger.
#pragma once

#include "fm_tiles.h"

namespace crosskern::cpu::CROSSKERN_ISA {

template <class T>
class FmForwardKernel {
  using A = Wide<T>;

 public:
  explicit FmForwardKernel(const FmForward& p) : p_(p) {}

  void run() const {
    const Tasks tasks(p_.rows, 3 * p_.fields * ceil_div(p_.width, kLanes<A>));
    run_fm_tiles<T>(p_, tasks, [&](int64_t) { return Body{typed<T>(p_.out, p_.width)}; });
  }

 private:
  struct Body {
    template <class Tile>
    INLINE void operator()(Tile tile) const {
      constexpr int N = Tile::kCount;
      Vec<A> before[N], sum[N];
      UNROLL for (int n = 0; n < N; ++n) before[n] = tile.get(n, 0), sum[n] = Vec<A>{};
      for (int64_t f = 1; f < tile.steps; ++f) {
        UNROLL for (int n = 0; n < N; ++n) {
          const Vec<A> value = tile.get(n, f);
          sum[n] += value * before[n];
          before[n] += value;
        }
      }
      UNROLL for (int n = 0; n < N; ++n) {
        store(tile.in(out)[n], tile.pooled(before[n], sum[n]), tile.extent);
      }
    }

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
      return Body{p_.width, typed<T>(p_.grad), out, later[task].data()};
    });
  }

 private:
  struct Body {
    template <class Tile>
    INLINE void operator()(Tile tile) const {
      constexpr int N = Tile::kCount, W = kLanes<A>;
      Vec<A> sum[N], g[N];
      UNROLL for (int n = 0; n < N; ++n) sum[n] = Vec<A>{};
      for (int64_t f = tile.steps - 1; f >= 0; --f) {
        UNROLL for (int n = 0; n < N; ++n) {
          store(later + (f * N + n) * W, sum[n]);
          sum[n] += tile.get(n, f);
        }
      }
      UNROLL for (int n = 0; n < N; ++n) {
        sum[n] = tile.other_lanes(sum[n]);
        g[n] = tile.spread(load(tile.in(grad)[n], tile.extent));
      }
      for (int64_t f = 0; f < tile.steps; ++f) {
        UNROLL for (int n = 0; n < N; ++n) {
          const Vec<A> others = sum[n] + load(later + (f * N + n) * W);
          sum[n] += tile.get(n, f);
          // The hardware does not foresee these scattered stores.
          prefetch(tile.in(out)[n] + f * width + kTileRows<A> * out.stride);
          tile.put(tile.in(out)[n], n, f, width, g[n] * others);
        }
      }
    }

    int64_t width;
    Strided<const T> grad;
    Strided<T> out;
    A* later;  // the sum of the fields after each one
  };

  const FmBackward& p_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
