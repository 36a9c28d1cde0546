// Working memory: aligned buffers, padded copies of weights, and sums that stay accurate.
#pragma once

#include "access.h"

namespace crosskern::cpu::CROSSKERN_ISA {

template <class Item>
class Buffer {
 public:
  explicit Buffer(int64_t size) : memory_(host_memory(size, sizeof(Item))), size_(size) {}

  INLINE Item* data() const { return static_cast<Item*>(memory_.get()); }
  INLINE Item& operator[](int64_t index) const { return data()[index]; }
  int64_t size() const { return size_; }
  void clear() const { std::fill_n(data(), size_, Item{}); }

 private:
  std::shared_ptr<void> memory_;
  int64_t size_;
};

// Rows of weights, padded with zeros to whole vectors.
template <class A>
class Padded {
 public:
  Padded(int64_t rows, int64_t width)
      : width_(width), stride_(round_up(width, kLanes<A>)), values_(rows * stride_) {}

  // Copies `rows` dense rows of T to the rows from `first` on. A null source gives zeros.
  template <class T>
  void fill(int64_t first, int64_t rows, const void* source) const {
    if (!source) {
      std::fill_n((*this)[first], rows * stride_, A{});
      return;
    }
    for (int64_t row = 0; row < rows; ++row) {
      const T* from = static_cast<const T*>(source) + row * width_;
      A* to = (*this)[first + row];
      for_each_vector<A>(0, width_, [=](int64_t i, auto extent) INLINE_LAMBDA {
        store(to + i, without_tiny(load(from + i, extent)));
      });
    }
  }

  INLINE A* operator[](int64_t row) const { return values_.data() + row * stride_; }
  INLINE Strided<const A> from(int64_t row) const { return {(*this)[row], stride_}; }
  INLINE int64_t stride() const { return stride_; }

 private:
  int64_t width_, stride_;
  Buffer<A> values_;
};

template <class Total, class A>
INLINE void add_to(Total* __restrict totals, const A* __restrict values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] += values[i];
}

// Writes value(0) ... value(count - 1), which are doubles, as T.
template <class T, class Value>
INLINE void store_each(T* target, int64_t count, Value value) {
  constexpr int64_t kPiece = 256;
  Wide<T> piece[kPiece];
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t size = std::min(kPiece, count - first);
    for (int64_t i = 0; i < size; ++i) piece[i] = value(first + i);
    convert(target + first, piece, size);
  }
}

// Sums over rows. One running float32 sum is too coarse by B = 4096, so kernels add into a block
// that moves into float64 totals every few hundred rows.
template <class A>
class BlockedSums {
 public:
  static constexpr int64_t kBlockRows = 256;

  BlockedSums(int64_t size, int64_t rows) : block_(size), totals_(rows > kBlockRows ? size : 0) {}

  // Calls add_rows(first, last), which adds into block(), for each block of [begin, end).
  template <class AddRows>
  INLINE void sum(int64_t begin, int64_t end, AddRows add_rows) const {
    for (int64_t first = begin; first < end; first += kBlockRows) {
      if (first == begin + kBlockRows) totals_.clear();
      if (first > begin) add_to(totals_.data(), block_.data(), block_.size());
      block_.clear();
      add_rows(first, std::min(first + kBlockRows, end));
    }
    if (end - begin <= kBlockRows) return;
    for (int64_t i = 0; i < block_.size(); ++i) block_[i] += totals_[i];
  }

  INLINE A* block() const { return block_.data(); }
  // Once sum() is done. Rounding to A halves what must travel between cores.
  const Buffer<A>& totals() const { return block_; }

 private:
  Buffer<A> block_;
  Buffer<double> totals_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
