// Dot products of a tile of R rows. Lane r of a result belongs to row r.
#pragma once

#include "access.h"
#include "lanes.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// Sums N x R products over the columns; add(sums, offset, extent) adds one vector of each.
// Wide rows are summed in spans, which keeps the rounding error from growing with the width.
template <class A, int R, int N, class Add>
INLINE void sum_columns(int64_t width, VectorOf<A, R> (&totals)[N], Add add) {
  constexpr int64_t kSpan = 256 * kLanes<A>;
  int64_t first = 0;
  UNROLL for (int n = 0; n < N; ++n) totals[n] = VectorOf<A, R>{};
  do {
    Vec<A> sums[N][R];
    UNROLL for (int i = 0; i < N * R; ++i) sums[i / R][i % R] = Vec<A>{};
    for_each_vector<A>(first, std::min(first + kSpan, width),
                       [&](int64_t d, auto extent) INLINE_LAMBDA { add(sums, d, extent); });
    UNROLL for (int n = 0; n < N; ++n) totals[n] += lane_sums(sums[n]);
  } while (__builtin_expect((first += kSpan) < width, 0));
}

// dots[n][r] = x[r] . weights[n], for padded weights. Meanwhile it fetches the rows of `upcoming`.
template <int R, int N, class T, class A>
INLINE void weight_dots(Strided<const T> x, Strided<const A> weights, int64_t width,
                        VectorOf<A, R> (&dots)[N], Strided<T> upcoming = {}) {
  sum_columns<A, R>(width, dots, [=](auto& sums, int64_t d, auto extent) INLINE_LAMBDA {
    if (upcoming.data) {
      const auto next = upcoming.corner(0, d);
      UNROLL for (int r = 0; r < R; ++r) prefetch(next[r]);
    }
    Vec<A> w[N];
    UNROLL for (int n = 0; n < N; ++n) w[n] = load(weights[n] + d);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec<A> value = load(x[r] + d, extent);
      UNROLL for (int n = 0; n < N; ++n) sums[n][r] += value * w[n];
    }
  });
}

// Lane r is a[r] . b[r].
template <int R, class T>
INLINE VectorOf<Wide<T>, R> row_dots(Strided<const T> a, Strided<const T> b, int64_t width) {
  VectorOf<Wide<T>, R> dots[1];
  sum_columns<Wide<T>, R>(width, dots, [=](auto& sums, int64_t d, auto extent) INLINE_LAMBDA {
    UNROLL for (int r = 0; r < R; ++r) sums[0][r] +=
        load(a[r] + d, extent) * load(b[r] + d, extent);
  });
  return dots[0];
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
