// What the Cross kernels share. A team takes a row and keeps it in registers. For the weights'
// gradients, a thread then takes a column of the tile of rows, which is still in cache.
#pragma once

#include "launch.h"

namespace crosskern::cuda {

// How many quads of a row a thread keeps. A block then holds 6,144 numbers, or half in float64.
template <class T>
constexpr int kHeldQuads = sizeof(T) == 8 ? 3 : 6;

// A thread's part of N rows. A wider row than its team holds is read again at each visit.
template <class T, int N>
class HeldRows {
 public:
  DEVICE HeldRows(Pack<const T*, N> rows, int64_t width, Team team, int lane)
      : rows_(rows), width_(width), step_(team.size), lane_(lane) {}

  // Calls body(index, values) for each of the thread's quads, with a quad of each row.
  template <class Body>
  DEVICE void visit(Body body) {
    const int64_t quads = quad_count(width_);
    for (int64_t first = lane_; first < quads; first += kHeldQuads<T> * step_) {
      if (first != held_from_) {
        held_from_ = first;
        UNROLL for (int i = 0; i < kHeldQuads<T> * N; ++i) {
          const int64_t index = first + i / N * step_;
          if (index < quads) held_[i] = load_stored(rows_[i % N], index, width_);
        }
      }
      UNROLL for (int i = 0; i < kHeldQuads<T>; ++i) {
        if (first + i * step_ >= quads) break;
        Quad<Wide<T>> values[N];
        UNROLL for (int n = 0; n < N; ++n) values[n] = convert<Wide<T>>(held_[i * N + n]);
        body(first + i * step_, values);
      }
    }
  }

 private:
  Pack<const T*, N> rows_;
  int64_t width_, held_from_ = -1;
  int step_, lane_;
  Quad<T> held_[kHeldQuads<T> * N];
};

// As staged: a row of quads for each w_l, one for c_L, and then q. A null bias is zero.
template <class T>
struct CrossWeights {
  using A = Wide<T>;
  using Item = Quad<A>;

  int64_t size() const { return (layers + 1) * quad_count(width) + quad_count(layers); }
  int64_t blocks() const { return 1; }

  DEVICE void fill(Item* w, int, int) const {
    const int64_t quads = quad_count(width);
    Item *c = w + layers * quads, *q = c + quads;
    for (int64_t d = threadIdx.x; d < quads; d += kThreads) c[d] = {};
    for (int64_t l = 0; l < layers; l += 4) {
      Item dots = {};
      for (int64_t d = threadIdx.x; d < quads; d += kThreads) {
        Item weights[4] = {}, biases[4] = {}, sum = c[d];
        UNROLL for (int n = 0; n < 4; ++n) {
          if (l + n < layers) weights[n] = load(row_of<T>({weight, width}, l + n), d, width);
          if (l + n < layers && bias) biases[n] = load(row_of<T>({bias, width}, l + n), d, width);
        }
        UNROLL for (int n = 0; n < 4; ++n) {
          if (l + n < layers) w[(l + n) * quads + d] = weights[n];
          add_dot(dots[n], sum, weights[n]);
          sum += biases[n];
        }
        c[d] = sum;
      }
      if (layers > 1) dots = Team{kThreads}.sum(dots);
      if (threadIdx.x == 0) q[l / 4] = dots;
    }
  }

  const void *weight, *bias;
  int64_t layers, width;
};

template <class T>
struct CrossTiling {
  CrossTiling(int64_t batch_rows, int64_t width) {
    // Enough threads to hold a row and to read whole cache lines, and more if the card has room.
    const int64_t quads = quad_count(width), spare = processor_count() * kThreads / batch_rows;
    team = Team::of(
        std::max(ceil_div(quads, kHeldQuads<T>), std::min(quads, std::max<int64_t>(8, spare))));
    const int64_t cached_rows = (16 << 10) / (width * sizeof(T));
    const int64_t even_rows = batch_rows / (2 * processor_count());
    rows = round_up(std::clamp<int64_t>(std::min(cached_rows, even_rows), 1, 64), team.per_block());
    tiles = ceil_div(batch_rows, rows);
  }

  Team team;
  int rows;
  int64_t tiles;
};

// sums[l] += sum_rows delta factors[l] x for l < L, and sums[L] += sum_rows g, each D long.
// factors(row, i) gives a quad of layers. Each column stays with one thread.
template <class T, class Factors>
DEVICE void add_columns(Wide<T>* sums, bool is_first, int64_t layers, int64_t width, Rows x,
                        Rows grad, int64_t first, int rows, const Wide<T>* delta, Factors factors) {
  using A = Wide<T>;
  for (int64_t d = threadIdx.x; d < width; d += kThreads) {
    for (int64_t l = 0; l < layers; l += 4) {
      Quad<A> sum = {}, before = {};
      A grad_sum = 0;
      UNROLL for (int n = 0; n < 4; ++n) {
        if (!is_first && l + n < layers) before[n] = sums[(l + n) * width + d];
      }
      _Pragma("unroll 4") for (int row = 0; row < rows; ++row) {
        sum += delta[row] * A(row_of<T>(x, first + row)[d]) * factors(row, l / 4);
        if (l == 0) grad_sum += A(row_of<T>(grad, first + row)[d]);
      }
      if (l == 0) sums[layers * width + d] = grad_sum + (is_first ? 0 : sums[layers * width + d]);
      UNROLL for (int n = 0; n < 4; ++n) {
        if (l + n < layers) sums[(l + n) * width + d] = before[n] + sum[n];
      }
    }
  }
}

}  // namespace crosskern::cuda
