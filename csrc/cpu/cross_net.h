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
        store(c + d, load(c + d) + load(bias + d, extent));
      });
    }
  }

  INLINE Strided<const A> w() const { return rows_.from(0); }
  INLINE const A* last_c() const { return rows_[layers_]; }

  template <class V>
  INLINE V next_alpha(V alpha, V p, int64_t l) const {
    return alpha * p + (alpha + q_[l]);
  }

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
  explicit CrossNetForwardKernel(const CrossNetForward& p) : p_(p), weights_(p) {}

  void run() const {
    const int64_t row_cost = (p_.layers + 4) * (ceil_div(p_.width, kLanes<A>) + 3);
    Tasks(p_.rows, row_cost).run([&](int64_t, int64_t begin, int64_t end) {
      for_each_tile<kTileRows<A>>(begin, end, [&](auto rows, int64_t row) { tile<rows()>(row); });
    });
  }

 private:
  template <int R>
  INLINE void tile(int64_t row) const {
    const auto x0 = typed<T>(p_.x0).from(row);
    VectorOf<A, R> alpha = VectorOf<A, R>{} + 1;
    for (int64_t l = 0; l < p_.layers; l += kTileLayers) {
      with_constant<kTileLayers>(p_.layers - l, [&](auto layers) INLINE_LAMBDA {
        alpha = advance<R, layers()>(alpha, x0, row, l);
      });
    }
    const auto out = typed<T>(p_.out, p_.width).from(row);
    const A* c = weights_.last_c();
    UNROLL for (int r = 0; r < R; ++r) {
      for_each_vector<A>(0, p_.width, [&](int64_t d, auto extent) INLINE_LAMBDA {
        store(out[r] + d, alpha[r] * load(x0[r] + d, extent) + load(c + d), extent);
      });
    }
  }

  // Takes alpha through the N layers from `first` on.
  template <int R, int N>
  INLINE VectorOf<A, R> advance(VectorOf<A, R> alpha, Strided<const T> x0, int64_t row,
                                int64_t first) const {
    const auto dots = typed<A>(p_.dots, p_.rows);
    VectorOf<A, R> p[N];
    weight_dots<R>(x0, weights_.w().from(first), p_.width, p);
    UNROLL for (int n = 0; n < N; ++n) {
      alpha = weights_.next_alpha(alpha, p[n], first + n);
      if (dots.data) write(dots[first + n] + row, p[n]);
    }
    return alpha;
  }

  const CrossNetForward& p_;
  CrossNetWeights<T> weights_;
};

template <class T>
class CrossNetBackwardKernel {
  using A = Wide<T>;
  static constexpr int kRows = std::min(kRegisters / 4, kLanes<A>);

  // The sums are L rows for dp x0, one row for g, and then kRows lanes of dq per layer.
  struct Workspace : BlockedSums<A> {
    Workspace(int64_t sums, int64_t layers) : BlockedSums<A>(sums), dp(layers * kRows) {}
    Buffer<A> dp;
  };

 public:
  explicit CrossNetBackwardKernel(const CrossNetBackward& p)
      : p_(p), weights_(p), stride_(weights_.w().stride), dq_offset_((p.layers + 1) * stride_) {}

  void run() const {
    const Tasks tasks(p_.rows, (2 * p_.layers + 8) * (stride_ / kLanes<A> + 1));
    const int64_t sums = p_.grad_weight ? dq_offset_ + p_.layers * kRows : 0;
    const auto workspaces = tasks.make<Workspace>(sums, p_.layers);
    with_wanted(p_.grad_x0, p_.grad_weight, [&](auto inputs, auto weights) {
      tasks.run([&](int64_t task, int64_t begin, int64_t end) {
        const Workspace& workspace = workspaces[task];
        workspace.sum(begin, end, [&](int64_t first, int64_t last) {
          for_each_tile<kRows>(first, last, [&](auto rows, int64_t row) {
            tile<rows(), inputs(), weights()>(row, workspace.dp.data(), workspace.block());
          });
        });
      });
    });
    if (p_.grad_weight) finish(merge_totals(workspaces));
  }

 private:
  template <int R, bool kInputs, bool kWeights>
  NOINLINE void tile(int64_t row, A* dp, A* sums) const {
    using Lanes = VectorOf<A, R>;
    const int64_t layers = p_.layers, stride = stride_;
    const auto x0 = typed<T>(p_.x0).from(row), grad = typed<T>(p_.grad).from(row);
    const auto grad_x0 = typed<T>(p_.grad_x0, p_.width).from(row);
    const auto dots = typed<A>(Rows{p_.dots, p_.rows});
    const auto w = weights_.w();

    Lanes alpha = Lanes{} + 1;
    for (int64_t l = 0; l < layers; ++l) {
      write(dp + l * R, alpha);
      alpha = weights_.next_alpha(alpha, read<Lanes>(dots[l] + row), l);
    }
    Lanes delta = row_dots<R>(grad, x0, p_.width);
    for (int64_t l = layers - 1; l >= 0; --l) {
      write(dp + l * R, delta * read<Lanes>(dp + l * R));
      if constexpr (kWeights) {
        A* dq = sums + dq_offset_ + l * kRows;
        write(dq, read<Lanes>(dq) + delta);
      }
      delta += delta * read<Lanes>(dots[l] + row);
    }

    for_each_vector<A>(0, p_.width, [&](int64_t d, auto extent) INLINE_LAMBDA {
      Vec<A> x[R], dx[R], g_sum = {};
      UNROLL for (int r = 0; r < R; ++r) {
        const Vec<A> g = load(grad[r] + d, extent);
        x[r] = load(x0[r] + d, extent);
        dx[r] = alpha[r] * g;
        g_sum += g;
      }
      for (int64_t l = 0; l < layers; ++l) {
        const Vec<A> weight = load(w[l] + d);
        Vec<A> dw = {};
        if constexpr (kWeights) dw = load(sums + l * stride + d);
        UNROLL for (int r = 0; r < R; ++r) {
          dx[r] += dp[l * R + r] * weight;
          dw += dp[l * R + r] * x[r];
        }
        if constexpr (kWeights) store(sums + l * stride + d, dw);
      }
      if constexpr (kWeights) {
        store(sums + layers * stride + d, load(sums + layers * stride + d) + g_sum);
      }
      if constexpr (kInputs) {
        UNROLL for (int r = 0; r < R; ++r) store(grad_x0[r] + d, dx[r], extent);
      }
    });
  }

  void finish(double* totals) const {
    const int64_t width = p_.width;
    const auto dq = [&](int64_t l) {
      double sum = 0;
      for (int r = 0; r < kRows; ++r) sum += totals[dq_offset_ + l * kRows + r];
      return sum;
    };

    const Padded<A> rows(2, width);
    rows.template fill<T>(0, 1, nullptr);
    A *c = rows[0], *bias = rows[1];
    for (int64_t l = 0; l < p_.layers; ++l) {
      const double *dw = totals + l * stride_, dq_l = dq(l);
      store_each(typed<T>(p_.grad_weight, width)[l], width,
                 [=](int64_t d) { return dw[d] + dq_l * c[d]; });
      convert(bias, static_cast<const T*>(p_.bias) + l * width, width);
      for (int64_t d = 0; d < width; ++d) c[d] += bias[d];
    }

    double* db = totals + p_.layers * stride_;
    for (int64_t l = p_.layers - 1; l >= 0; --l) {
      store_each(typed<T>(p_.grad_bias, width)[l], width, [=](int64_t d) { return db[d]; });
      const A* w = weights_.w()[l];
      const double dq_l = dq(l);
      for (int64_t d = 0; d < width; ++d) db[d] += dq_l * w[d];
    }
  }

  const CrossNetBackward& p_;
  CrossNetWeights<T> weights_;
  int64_t stride_, dq_offset_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
