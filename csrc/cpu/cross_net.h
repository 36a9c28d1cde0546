// The Cross stack in one pass.  x0, out: (B, D);  w, b: (L, D)
//
// Layer l's input is alpha_l x0 + c_l, with alpha a number per row and c shared by all rows:
//
//   c_l = b_0 + ... + b_(l-1)    q_l = c_l . w_l    p_l = x0 . w_l
//   alpha_0 = 1    alpha_(l+1) = alpha_l (1 + p_l) + q_l    out = alpha_L x0 + c_L
//
//   delta_L = g . x0    delta_l = delta_(l+1) (1 + p_l)
//   dp_l = delta_(l+1) alpha_l    dq_l = sum_rows delta_(l+1)
//   dx0 = alpha_L g + sum_l dp_l w_l
//   dw_l = sum_rows dp_l x0 + dq_l c_l    db_j = sum_rows g + sum_(l>j) dq_l w_l
#pragma once

#include "dots.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// sums[m][c] += factors[m, i] * (vector c of source[i]) for i < count, with the given steps between
// factors. With `ahead` above zero, it fetches the same columns that many rows on.
template <int kStepM, int kStepI, int M, int C, class V, class S, class Extent>
INLINE void multiply_add(V (&sums)[M][C], const Element<V>* factors, Strided<const S> source,
                         int64_t count, Extent extent, int64_t ahead) {
  for (int64_t i = 0; i < count; ++i, factors += kStepI, source.data += source.stride) {
    if (ahead) prefetch<C>(source[ahead]);
    V values[C];
    UNROLL for (int c = 0; c < C; ++c) values[c] =
        load(source.data + c * kLanes<Element<V>>, extent);
    UNROLL for (int m = 0; m < M; ++m) {
      UNROLL for (int c = 0; c < C; ++c) sums[m][c] += factors[m * kStepM] * values[c];
    }
  }
}

// What all rows share: w, c_L and q.
template <class T>
class CrossNetWeights {
  using A = Wide<T>;

 public:
  explicit CrossNetWeights(const CrossNetInputs& p)
      : layers_(p.layers), rows_(p.layers + 1, p.width), q_(p.layers) {
    rows_.template fill<T>(0, layers_, p.weight);
    rows_.template fill<T>(layers_, 1, nullptr);
    A* c = rows_[layers_];
    for (int64_t l = 0; l < layers_; ++l) {
      q_[l] = row_dots<1>(rows_.from(layers_), rows_.from(l), rows_.stride())[0];
      const T* bias = static_cast<const T*>(p.bias) + l * p.width;
      for_each_vector<A>(0, p.width, [=](int64_t d, auto extent) INLINE_LAMBDA {
        store(c + d, load(c + d) + without_tiny(load(bias + d, extent)));
      });
    }
  }

  INLINE Strided<const A> w() const { return rows_.from(0); }
  INLINE const A* last_c() const { return rows_[layers_]; }
  INLINE const A* q() const { return q_.data(); }

 private:
  int64_t layers_;
  Padded<A> rows_;
  Buffer<A> q_;
};

template <class T>
class CrossNetForwardKernel {
  using A = Wide<T>;
  static constexpr int kTileLayers = kRegisters == 32 ? 6 : 3;

 public:
  explicit CrossNetForwardKernel(const CrossNetForward& p)
      : p_(p), weights_(p), strips_(p.rows, p.width, kTileRows<A>, 8 << 10) {}

  void run() const {
    const int64_t row_cost = (p_.layers + 4) * (ceil_div(p_.width, kLanes<A>) + 3);
    Tasks(p_.rows, row_cost).run([&](int64_t, int64_t begin, int64_t end) {
      if (p_.width == 1) return one_column(begin, end);
      strips_.each(begin, end, [&](int64_t first, int64_t rows) {
        A alpha[Strips<T>::kMostRows];
        std::fill(std::begin(alpha), std::end(alpha), A{1});
        for (int64_t l = 0; l < p_.layers; l += kTileLayers) {
          with_constant<kTileLayers>(
              p_.layers - l, [&](auto layers) { advance<layers()>(first, rows, l, alpha); });
        }
        write_rows(first, rows, alpha);
      });
    });
  }

 private:
  // With D = 1 the lanes run across rows.
  void one_column(int64_t begin, int64_t end) const {
    for_each_vector<A>(begin, end, [&](int64_t row, auto extent) INLINE_LAMBDA {
      const Vec<A> x0 = load_column(typed<T>(p_.x0).from(row), extent);
      Vec<A> alpha = splat(A{1});
      for (int64_t l = 0; l < p_.layers; ++l) {
        const Vec<A> p = x0 * *weights_.w()[l];
        advance_alpha(alpha, p, weights_.q()[l]);
        if (p_.dots) store(typed<A>(p_.dots, p_.rows)[l] + row, p, extent);
      }
      store(typed<T>(p_.out, 1)[row], alpha * x0 + *weights_.last_c(), extent);
    });
  }

  // Takes a strip's alpha through the N layers from `layer` on.
  template <int N>
  NOINLINE void advance(int64_t first, int64_t rows, int64_t layer, A* alpha) const {
    const int64_t width = p_.width;
    const auto x0 = typed<T>(p_.x0).from(first);
    const auto w = weights_.w().from(layer);
    const auto dots = typed<A>(p_.dots, p_.rows).from(layer);
    const auto upcoming = typed<T>(strips_.prefetches && layer == 0 ? p_.out : nullptr, width);
    const A* q = weights_.q() + layer;
    for_each_tile<kTileRows<A>>(0, rows, [&](auto tile_rows, int64_t row) INLINE_LAMBDA {
      constexpr int R = decltype(tile_rows)::value;
      VectorOf<A, R> p[N], value = read<VectorOf<A, R>>(alpha + row);
      weight_dots<R>(x0.from(row), w, width, p, upcoming.from(first + row));
      UNROLL for (int n = 0; n < N; ++n) advance_alpha(value, p[n], q[n]);
      write(alpha + row, value);
      if (!dots.data) return;
      UNROLL for (int n = 0; n < N; ++n) write(dots[n] + first + row, p[n]);
    });
  }

  NOINLINE void write_rows(int64_t first, int64_t rows, const A* alpha) const {
    const int64_t width = p_.width;
    const auto x0 = typed<T>(p_.x0).from(first);
    const auto out = typed<T>(p_.out, width).from(first);
    const A* c = weights_.last_c();
    const bool prefetches = strips_.prefetches;
    for (int64_t row = 0; row < rows; ++row) {
      const Vec<A> scale = splat(alpha[row]);
      for_each_aligned_vector(out[row], width, [&](int64_t d, auto extent) INLINE_LAMBDA {
        if (prefetches) prefetch(x0[row + rows] + d);
        store(out[row] + d, scale * load(x0[row] + d, extent) + load(c + d, extent), extent);
      });
    }
  }

  const CrossNetForward& p_;
  CrossNetWeights<T> weights_;
  Strips<T> strips_;
};

template <class T>
class CrossNetBackwardKernel {
  using A = Wide<T>;
  static constexpr int W = kLanes<A>, kStrip = Strips<T>::kMostRows;
  static constexpr int kColumns = kRegisters / 8;

  // The sums are L rows for dp x0, one row for g, and then a vector of dq per layer.
  // `factors` has a strip's dp for each layer, and then its alpha_L.
  struct Workspace : BlockedSums<A> {
    Workspace(int64_t sums, int64_t rows, int64_t layers)
        : BlockedSums<A>(sums, rows), factors((layers + 1) * kStrip) {}
    Buffer<A> factors;
  };

 public:
  // Each strip reads and writes all L rows of sums, so a deeper stack takes longer strips.
  explicit CrossNetBackwardKernel(const CrossNetBackward& p)
      : p_(p),
        weights_(p),
        strips_(p.rows, p.width, 8, p.layers * (8 << 10)),
        stride_(weights_.w().stride),
        dq_offset_((p.layers + 1) * stride_) {}

  void run() const {
    const Tasks tasks(p_.rows, (2 * p_.layers + 8) * (stride_ / W + 1));
    const auto workspaces = tasks.make<Workspace>(p_.grad_weight ? dq_offset_ + p_.layers * W : 0,
                                                  tasks.rows_per_task(), p_.layers);
    tasks.run([&](int64_t task, int64_t begin, int64_t end) {
      const Workspace& work = workspaces[task];
      work.sum(begin, end, [&](int64_t block_begin, int64_t block_end) {
        strips_.each(block_begin, block_end, [&](int64_t first, int64_t rows) {
          if (p_.width == 1) return one_column(first, rows, work.factors.data(), work.block());
          find_factors(first, rows, work.factors.data(), work.block());
          if (p_.grad_x0) write_grad_x0(first, rows, work.factors.data());
          if (!p_.grad_weight) return;
          const Strided<A> sums{work.block(), stride_};
          for (int64_t l = 0; l < p_.layers; l += 6) {
            with_constant<6>(p_.layers - l, [&](auto layers) {
              add_rows<layers()>(typed<T>(p_.x0).from(first), rows, &work.factors[l * kStrip],
                                 sums.from(l), strips_.prefetches && l == 0);
            });
          }
        });
      });
    });
    if (p_.grad_weight) finish(merge_totals(workspaces));
  }

 private:
  NOINLINE void find_factors(int64_t first, int64_t rows, A* factors, A* sums) const {
    const int64_t layers = p_.layers, width = p_.width;
    const auto x0 = typed<T>(p_.x0).from(first), grad = typed<T>(p_.grad).from(first);
    const auto upcoming = typed<T>(strips_.prefetches ? p_.grad_x0 : nullptr, width).from(first);
    A* g_sums = sums ? sums + layers * stride_ : nullptr;

    A last_delta[kStrip];
    for_each_tile<kTileRows<A>>(0, rows, [&](auto tile_rows, int64_t row) INLINE_LAMBDA {
      constexpr int R = decltype(tile_rows)::value;
      VectorOf<A, R> delta[1];
      sum_columns<A, R>(width, delta, [&](auto& products, int64_t d, auto extent) INLINE_LAMBDA {
        const auto g = grad.corner(row, d), x = x0.corner(row, d);
        Vec<A> g_sum = {};
        UNROLL for (int r = 0; r < R; ++r) {
          const Vec<A> value = load(g[r], extent);
          products[0][r] += value * load(x[r], extent);
          g_sum += value;
        }
        if (sums) store(g_sums + d, load(g_sums + d) + g_sum);
        if (!upcoming.data) return;
        const auto next = upcoming.corner(row, d);
        UNROLL for (int r = 0; r < R; ++r) prefetch(next[r]);
      });
      write(last_delta + row, delta[0]);
    });
    for_each_vector<A>(0, rows, [&](int64_t row, auto extent) INLINE_LAMBDA {
      recur(first + row, extent, load(last_delta + row, extent), {factors + row, kStrip}, sums);
    });
  }

  // The recurrences, with the lanes across rows. Lanes past the last row hold delta = 0.
  template <class Extent>
  INLINE void recur(int64_t row, Extent extent, Vec<A> delta, Strided<A> factor, A* sums) const {
    const int64_t layers = p_.layers;
    const auto dots = typed<A>(Rows{p_.dots, p_.rows});
    const A* q = weights_.q();
    Vec<A> alpha = splat(A{1});
    for (int64_t l = 0; l < layers; ++l) {
      store(factor[l], alpha);
      advance_alpha(alpha, load(dots[l] + row, extent), q[l]);
    }
    store(factor[layers], alpha);
    for (int64_t l = layers - 1; l >= 0; --l) {
      store(factor[l], delta * load(factor[l]));
      if (sums) store(sums + dq_offset_ + l * W, load(sums + dq_offset_ + l * W) + delta);
      retreat_delta(delta, load(dots[l] + row, extent));
    }
  }

  // It leaves each sum spread over the lanes.
  void one_column(int64_t first, int64_t rows, A* factors, A* sums) const {
    const int64_t layers = p_.layers;
    const Strided<A> factor{factors, kStrip};
    for_each_vector<A>(first, first + rows, [&](int64_t row, auto extent) INLINE_LAMBDA {
      const Vec<A> g = load_column(typed<T>(p_.grad).from(row), extent);
      const Vec<A> x0 = load_column(typed<T>(p_.x0).from(row), extent);
      recur(row, extent, g * x0, factor, sums);
      Vec<A> grad_x0 = load(factor[layers]) * g;
      for (int64_t l = 0; l < layers; ++l) {
        grad_x0 += load(factor[l]) * *weights_.w()[l];
        if (sums) store(sums + l * W, load(sums + l * W) + load(factor[l]) * x0);
      }
      if (sums) store(sums + layers * W, load(sums + layers * W) + g);
      if (p_.grad_x0) store(typed<T>(p_.grad_x0, 1)[row], grad_x0, extent);
    });
  }

  // dx0 = alpha_L g + sum_l dp_l w_l
  NOINLINE void write_grad_x0(int64_t first, int64_t rows, const A* factors) const {
    const int64_t layers = p_.layers, width = p_.width;
    const auto w = weights_.w();
    const auto grad = typed<T>(p_.grad).from(first);
    const auto grad_x0 = typed<T>(p_.grad_x0, width).from(first);
    const bool prefetches = strips_.prefetches;
    for_each_tile<4>(0, rows, [&](auto tile_rows, int64_t row) INLINE_LAMBDA {
      for_each_group<A, kColumns>(width, [&](auto columns, int64_t d, auto extent) INLINE_LAMBDA {
        constexpr int R = decltype(tile_rows)::value, C = decltype(columns)::value;
        const auto g = grad.corner(row, d);
        const A* alpha = factors + layers * kStrip + row;
        Vec<A> sums[R][C];
        UNROLL for (int r = 0; r < R; ++r) {
          if (prefetches) prefetch<C>(g[rows + r]);
          UNROLL for (int c = 0; c < C; ++c) sums[r][c] = alpha[r] * load(g[r] + c * W, extent);
        }
        multiply_add<1, kStrip>(sums, factors + row, w.corner(0, d), layers, Whole{}, 0);
        const auto target = grad_x0.corner(row, d);
        UNROLL for (int i = 0; i < R * C; ++i) {
          store(target[i / C] + i % C * W, sums[i / C][i % C], extent);
        }
      });
    });
  }

  // Adds N weighted sums of a strip's rows to N rows of `totals`.
  template <int N>
  NOINLINE void add_rows(Strided<const T> source, int64_t rows, const A* factors, Strided<A> totals,
                         bool prefetches) const {
    for_each_group<A, kColumns>(p_.width, [&](auto columns, int64_t d, auto extent) INLINE_LAMBDA {
      constexpr int C = decltype(columns)::value;
      Vec<A> sums[N][C];
      UNROLL for (int i = 0; i < N * C; ++i) sums[i / C][i % C] = Vec<A>{};
      multiply_add<kStrip, 1>(sums, factors, source.corner(0, d), rows, extent,
                              prefetches ? rows : 0);
      const auto target = totals.corner(0, d);
      UNROLL for (int i = 0; i < N * C; ++i) {
        A* total = target[i / C] + i % C * W;
        store(total, load(total) + sums[i / C][i % C]);
      }
    });
  }

  void finish(A* totals) const {
    const int64_t layers = p_.layers, width = p_.width;
    const Strided<A> sums{totals, stride_}, dq{totals + dq_offset_, W};
    const auto w = weights_.w();
    const auto bias = typed<T>(Rows{p_.bias, width});
    const auto grad_weight = typed<T>(p_.grad_weight, width),
               grad_bias = typed<T>(p_.grad_bias, width);
    for (int64_t l = 0; l < layers; ++l) store(dq[l], sum_across(load(dq[l])));
    for (int64_t l = 0; width == 1 && l <= layers; ++l) store(sums[l], sum_across(load(sums[l])));
    for_each_vector<A>(0, width, [&](int64_t d, auto extent) INLINE_LAMBDA {
      Vec<A> c = {}, db = load(sums[layers] + d);
      for (int64_t l = 0; l < layers; ++l) {
        store(grad_weight[l] + d, load(sums[l] + d) + load(dq[l]) * c, extent);
        c += without_tiny(load(bias[l] + d, extent));
      }
      for (int64_t l = layers - 1; l >= 0; --l) {
        store(grad_bias[l] + d, db, extent);
        db += load(dq[l]) * load(w[l] + d);
      }
    });
  }

  const CrossNetBackward& p_;
  CrossNetWeights<T> weights_;
  Strips<T> strips_;
  int64_t stride_, dq_offset_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
