// One Cross layer's forward pass on transposed inputs, with the lanes across rows. Copying both
// inputs first would take longer than plain PyTorch does. The equations are in cross.h.
#pragma once

#include "lanes.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

template <class T>
class CrossByColumnsKernel {
  using A = Wide<T>;
  static constexpr int W = kLanes<A>;
  // Rows are taken this many vectors at a time, so that each column is read in long runs.
  static constexpr int kStripVectors = 32;

 public:
  explicit CrossByColumnsKernel(const CrossForward& p) : p_(p), weights_(2, p.width) {
    weights_.template fill<T>(0, 1, p.weight);
    weights_.template fill<T>(1, 1, p.bias);
  }

  void run() const {
    Tasks(p_.rows, 12 * ceil_div(p_.width, W)).run([&](int64_t, int64_t begin, int64_t end) {
      for (int64_t first = begin; first < end; first += kStripVectors * W) {
        const int64_t rows = std::min<int64_t>(kStripVectors * W, end - first);
        A s[kStripVectors * W] = {};
        add_dots(first, rows, s);
        write_rows(first, rows, s);
      }
    });
  }

 private:
  // In spans of columns, which keeps the rounding error from growing with the width.
  NOINLINE void add_dots(int64_t first, int64_t rows, A* s) const {
    constexpr int64_t kSpan = 256;
    const auto x = typed<T>(p_.x);
    for (int64_t begin = 0; begin < p_.width; begin += kSpan) {
      A sums[kStripVectors * W] = {};
      for_each_tile<8>(begin, std::min(begin + kSpan, p_.width), [&](auto columns, int64_t d) {
        for_each_vector<A>(0, rows, [&](int64_t row, auto extent) INLINE_LAMBDA {
          Vec<A> sum = {};
          UNROLL for (int i = 0; i < decltype(columns)::value; ++i) {
            sum += weights_[0][d + i] * load(x[d + i] + first + row, extent);
          }
          store(sums + row, load(sums + row) + sum);
        });
      });
      add_to(s, sums, rows);
    }
  }

  NOINLINE void write_rows(int64_t first, int64_t rows, const A* s) const {
    const int64_t width = p_.width;
    const bool residual = p_.residual;
    for_each_vector<A>(0, width, [&](int64_t d, auto columns) INLINE_LAMBDA {
      for_each_vector<A>(0, rows, [&](int64_t row, auto extent) INLINE_LAMBDA {
        const auto x0 = typed<T>(p_.x0).corner(d, first + row);
        const auto x = typed<T>(p_.x).corner(d, first + row);
        Vec<A> block[W] = {};
        UNROLL for (int i = 0; i < W; ++i) {
          if (i >= lane_count<A>(columns)) continue;
          block[i] = load(s + row) * load(x0[i], extent) + weights_[1][d + i];
          if (residual) block[i] += load(x[i], extent);
        }
        transpose(block);
        const auto out = typed<T>(p_.out, width).corner(first + row, d);
        UNROLL for (int i = 0; i < W; ++i) {
          if (i < lane_count<A>(extent)) store(out[i], block[i], columns);
        }
      });
    });
  }

  const CrossForward& p_;
  Padded<A> weights_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
