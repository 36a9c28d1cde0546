// Copies an input into the layout that the kernels read, and a transposed one in tiles. Torch's own
// copy goes element by element, and would take longer than the layer.
#pragma once

#include "lanes.h"
#include "tasks.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// Transposes a block of `rows` vectors, of which `extent` says how much is there.
template <class T, class Extent, class V>
INLINE void load_transposed(Strided<const T> source, int64_t rows, Extent extent,
                            V (&block)[kLanes<Wide<T>>]) {
  UNROLL for (int i = 0; i < kLanes<Wide<T>>; ++i) block[i] =
      i < rows ? load(source[i], extent) : V{};
  transpose(block);
}

template <class T>
class DenseCopyKernel {
  using A = Wide<T>;
  static constexpr int W = kLanes<A>;

 public:
  explicit DenseCopyKernel(const DenseCopy& p) : p_(p) {}

  void run() const {
    const int64_t bands = ceil_div(p_.rows, W);
    Tasks(p_.count * bands, 8 * round_up(p_.width, W))
        .run([&](int64_t, int64_t begin, int64_t end) {
          for (int64_t band = begin; band < end; ++band) copy_band(band / bands, band % bands * W);
        });
  }

 private:
  INLINE void copy_band(int64_t matrix, int64_t first) const {
    const Strided<const T> columns{static_cast<const T*>(p_.source) + matrix * p_.matrix_stride,
                                   p_.column_stride};
    const auto out = typed<T>(p_.out, p_.width).from(matrix * p_.rows);
    const int64_t width = p_.width, last = std::min(first + W, p_.rows);
    if (p_.row_stride != 1) {
      for (int64_t row = first; row < last; ++row) {
        const Strided<const T> source{columns.data + row * p_.row_stride, columns.stride};
        T* __restrict target = out[row];
        _Pragma("GCC unroll 4") for (int64_t d = 0; d < width; ++d) target[d] = *source[d];
      }
      return;
    }
    for_each_vector<A>(first, last, [&](int64_t, auto rows) INLINE_LAMBDA {
      for_each_vector<A>(0, width, [&](int64_t d, auto extent) INLINE_LAMBDA {
        Vec<A> block[W];
        load_transposed(columns.corner(d, first), width - d, rows, block);
        const auto target = out.corner(first, d);
        // The hardware does not foresee reads that are a column apart.
        const auto ahead = columns.corner(d, first + 2 * W);
        UNROLL for (int i = 0; i < W; ++i) __builtin_prefetch(ahead[i], 0, 2);
        UNROLL for (int i = 0; i < W; ++i) {
          if (first + i < last) store(target[i], block[i], extent);
        }
      });
    });
  }

  const DenseCopy& p_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
