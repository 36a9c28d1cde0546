// One Cross layer.  x0, x, out: (B, D);  w, b: (D)
//
//   s = x . w       out = s x0 + b [+ x]
//   ds = g . x0     dx0 = s g      dx = ds w [+ g]      dw = sum_rows ds x      db = sum_rows g
//
// Backward reads x anyway, so it computes s again and nothing is saved.
#pragma once

#include "dots.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// Memory sets the pace for wide rows, and the hardware fetches them best one at a time.
template <class A, class Body>
INLINE void for_each_cross_tile(int64_t width, int64_t begin, int64_t end, Body body) {
  if (width * sizeof(A) >= 512) for_each_tile<1>(begin, end, body);
  else for_each_tile<kTileRows<A>>(begin, end, body);
}

template <class T>
class CrossForwardKernel {
  using A = Wide<T>;

 public:
  explicit CrossForwardKernel(const CrossForward& p) : p_(p), weights_(2, p.width) {
    weights_.template fill<T>(0, 1, p.weight);
    weights_.template fill<T>(1, 1, p.bias);
  }

  void run() const {
    Tasks(p_.rows, 6 * ceil_div(p_.width, kLanes<A>) + 8)
        .run([&](int64_t, int64_t begin, int64_t end) {
          if (p_.width == 1) return one_column(begin, end);
          for_each_cross_tile<A>(p_.width, begin, end,
                                 [&](auto rows, int64_t row) { tile<rows()>(row); });
        });
  }

 private:
  // With D = 1 the lanes run across rows.
  void one_column(int64_t begin, int64_t end) const {
    const auto x0 = typed<T>(p_.x0), x = typed<T>(p_.x);
    for_each_vector<A>(begin, end, [&](int64_t row, auto extent) INLINE_LAMBDA {
      const Vec<A> own = load_column(x.from(row), extent);
      Vec<A> value = own * *weights_[0] * load_column(x0.from(row), extent) + *weights_[1];
      if (p_.residual) value += own;
      store(typed<T>(p_.out, 1)[row], value, extent);
    });
  }

  template <int R>
  INLINE void tile(int64_t row) const {
    const auto x0 = typed<T>(p_.x0).from(row), x = typed<T>(p_.x).from(row);
    const auto out = typed<T>(p_.out, p_.width).from(row);
    const A* bias = weights_[1];
    const bool residual = p_.residual;
    VectorOf<A, R> s[1];
    weight_dots<R>(x, weights_.from(0), p_.width, s);
    UNROLL for (int r = 0; r < R; ++r) {
      for_each_vector<A>(0, p_.width, [&](int64_t d, auto extent) INLINE_LAMBDA {
        Vec<A> value = s[0][r] * load(x0[r] + d, extent) + load(bias + d);
        if (residual) value += load(x[r] + d, extent);
        store(out[r] + d, value, extent);
      });
    }
  }

  const CrossForward& p_;
  Padded<A> weights_;
};

template <class T>
class CrossBackwardKernel {
  using A = Wide<T>;

 public:
  explicit CrossBackwardKernel(const CrossBackward& p) : p_(p), weight_(1, p.width) {
    weight_.template fill<T>(0, 1, p.weight);
  }

  void run() const {
    const int64_t stride = weight_.stride();
    const Tasks tasks(p_.rows, 12 * stride / kLanes<A> + 16);
    const auto sums =
        tasks.make<BlockedSums<A>>(p_.grad_weight ? 2 * stride : 0, tasks.rows_per_task());
    tasks.run([&](int64_t task, int64_t begin, int64_t end) {
      sums[task].sum(begin, end, [&](int64_t first, int64_t last) {
        if (p_.width == 1) return one_column(first, last, sums[task].block());
        for_each_cross_tile<A>(p_.width, first, last, [&](auto rows, int64_t row) {
          tile<rows()>(row, sums[task].block());
        });
      });
    });
    if (!p_.grad_weight) return;
    const A* totals = merge_totals(sums);
    convert(static_cast<T*>(p_.grad_weight), totals, p_.width);
    convert(static_cast<T*>(p_.grad_bias), totals + stride, p_.width);
  }

 private:
  void one_column(int64_t begin, int64_t end, A* sums) const {
    const A weight = *weight_[0];
    Vec<A> dw = {}, db = {};
    for_each_vector<A>(begin, end, [&](int64_t row, auto extent) INLINE_LAMBDA {
      const Vec<A> g = load_column(typed<T>(p_.grad).from(row), extent);
      const Vec<A> x = load_column(typed<T>(p_.x).from(row), extent);
      const Vec<A> ds = g * load_column(typed<T>(p_.x0).from(row), extent);
      if (p_.grad_x0) store(typed<T>(p_.grad_x0, 1)[row], x * weight * g, extent);
      if (p_.grad_x) {
        store(typed<T>(p_.grad_x, 1)[row], ds * weight + (p_.residual ? g : Vec<A>{}), extent);
      }
      dw += ds * x;
      db += g;
    });
    if (!sums) return;
    sums[0] += sum_across(dw)[0];
    sums[weight_.stride()] += sum_across(db)[0];
  }

  template <int R>
  INLINE void tile(int64_t row, A* sums) const {
    const int64_t width = p_.width, stride = weight_.stride();
    const auto x = typed<T>(p_.x).from(row), grad = typed<T>(p_.grad).from(row);
    const auto grad_x0 = typed<T>(p_.grad_x0, width).from(row);
    const auto grad_x = typed<T>(p_.grad_x, width).from(row);
    const A* weight = weight_[0];
    const bool residual = p_.residual;

    VectorOf<A, R> s[1] = {}, ds = {};
    if (grad_x0.data) weight_dots<R>(x, weight_.from(0), width, s);
    if (grad_x.data || sums) ds = row_dots<R>(grad, typed<T>(p_.x0).from(row), width);
    UNROLL for (int r = 0; r < R; ++r) {
      for_each_vector<A>(0, width, [&](int64_t d, auto extent) INLINE_LAMBDA {
        const Vec<A> g = load(grad[r] + d, extent);
        if (grad_x0.data) store(grad_x0[r] + d, s[0][r] * g, extent);
        if (grad_x.data) {
          store(grad_x[r] + d, ds[r] * load(weight + d) + (residual ? g : Vec<A>{}), extent);
        }
      });
    }
    if (!sums) return;
    for_each_vector<A>(0, width, [&](int64_t d, auto extent) INLINE_LAMBDA {
      Vec<A> dw = {}, db = {};
      UNROLL for (int r = 0; r < R; ++r) {
        dw += ds[r] * load(x[r] + d, extent);
        db += load(grad[r] + d, extent);
      }
      store(sums + d, load(sums + d) + dw);
      store(sums + stride + d, load(sums + stride + d) + db);
    });
  }

  const CrossBackward& p_;
  Padded<A> weight_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
