// Loads and stores of any stored type, of a whole vector or of the part that ends a row.
#pragma once

#include "half.h"

namespace crosskern::cpu::CROSSKERN_ISA {

struct Whole {};

// The first `count` lanes. The rest load as zero, and their memory is not touched.
struct Part {
  int count;
};

template <class A, class Extent>
INLINE int lane_count(Extent extent) {
  if constexpr (std::is_same_v<Extent, Whole>) return kLanes<A>;
  else return extent.count;
}

template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Halves, Vec<Wide<T>>>;

// Copies fewer than 2 * kPiece elements, with no loop and no call.
template <class T, int kPiece>
INLINE void copy_few(char* target, const char* source, int count) {
  if constexpr (kPiece > 0) {
    const int bytes = (count & kPiece) * sizeof(T);
    if (bytes) std::memcpy(target, source, kPiece * sizeof(T));
    copy_few<T, kPiece / 2>(target + bytes, source + bytes, count);
  }
}

template <class T>
INLINE Stored<T> load_stored(const T* source, Whole) {
  return read<Stored<T>>(source);
}

template <class T>
INLINE Stored<T> load_stored(const T* source, Part part) {
#if defined(CROSSKERN_AVX512)
  const uint32_t mask = (1u << part.count) - 1;
  if constexpr (sizeof(T) == 2) return (Halves)_mm256_maskz_loadu_epi16(mask, source);
  else if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, source);
  else return _mm512_maskz_loadu_pd(mask, source);
#elif defined(CROSSKERN_AVX2)
  const int* words = reinterpret_cast<const int*>(source);
  const int word_count = part.count * sizeof(T) / 4;
  const __m256i mask = (__m256i)(lane_numbers<float>() < word_count);
  if constexpr (sizeof(T) == 2) {
    // Masks work on 32-bit words, so the last element comes by itself.
    const uint16_t last = part.count - 1;
    const Halves pairs = (Halves)_mm_maskload_epi32(words, _mm256_castsi256_si128(mask));
    return Halves{0, 1, 2, 3, 4, 5, 6, 7} == last ? Halves{} + uint16_t(source[last]) : pairs;
  } else {
    return (Stored<T>)_mm256_maskload_epi32(words, mask);
  }
#else
  Stored<T> value{};
  UNROLL for (int lane = 0; lane < kLanes<Wide<T>> - 1; ++lane) {
    if (lane < part.count) value[lane] = Element<Stored<T>>(source[lane]);
  }
  return value;
#endif
}

template <class T>
INLINE void store_stored(T* target, Stored<T> value, Whole) {
  write(target, value);
}

template <class T>
INLINE void store_stored(T* target, Stored<T> value, Part part) {
#if defined(CROSSKERN_AVX512)
  const uint32_t mask = (1u << part.count) - 1;
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(target, mask, (__m256i)value);
  else if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, mask, value);
  else _mm512_mask_storeu_pd(target, mask, value);
#else
  // AVX2 has a masked store, but it is microcoded on AMD's cores before Zen 4.
  copy_few<T, kLanes<Wide<T>> / 2>(reinterpret_cast<char*>(target),
                                   reinterpret_cast<const char*>(&value), part.count);
#endif
}

template <class T, class Extent = Whole>
INLINE Vec<Wide<T>> load(const T* source, Extent extent = {}) {
  if constexpr (sizeof(T) == 2) return widen(load_stored(source, extent), T{});
  else return load_stored(source, extent);
}

template <class T, class Extent = Whole>
INLINE void store(T* target, Vec<Wide<T>> value, Extent extent = {}) {
  if constexpr (sizeof(T) == 2) store_stored(target, narrow(value, T{}), extent);
  else store_stored(target, value, extent);
}

// Calls body(offset, extent) for each vector of the elements in [begin, end).
template <class A, class Body>
INLINE void for_each_vector(int64_t begin, int64_t end, Body body) {
  int64_t offset = begin;
  for (; offset + kLanes<A> <= end; offset += kLanes<A>) body(offset, Whole{});
  if (offset < end) body(offset, Part{static_cast<int>(end - offset)});
}

// The same over a row of output. A long row starts with a part that aligns the stores.
template <class T, class Body>
INLINE void for_each_aligned_vector(T* row, int64_t width, Body body) {
  constexpr int W = kLanes<Wide<T>>;
  const int head = width < 8 * W ? 0 : -(reinterpret_cast<uintptr_t>(row) / sizeof(T)) % W;
  if (head) body(0, Part{head});
  for_each_vector<Wide<T>>(head, width, body);
}

// Calls body(Int<vectors>, offset, extent) for groups of N vectors, then for those that are left.
template <class A, int N, class Body>
INLINE void for_each_group(int64_t width, Body body) {
  int64_t offset = 0;
  for (; offset + N * kLanes<A> <= width; offset += N * kLanes<A>) body(Int<N>{}, offset, Whole{});
  for_each_vector<A>(offset, width,
                     [&](int64_t d, auto extent) INLINE_LAMBDA { body(Int<1>{}, d, extent); });
}

template <class To, class From>
void convert(To* target, const From* source, int64_t count) {
  for_each_vector<Wide<To>>(0, count, [=](int64_t i, auto extent) INLINE_LAMBDA {
    store(target + i, load(source + i, extent), extent);
  });
}

// Rows of T, `stride` elements apart.
template <class T>
struct Strided {
  T* data;
  int64_t stride;

  INLINE T* operator[](int64_t row) const { return data + row * stride; }
  INLINE Strided from(int64_t row) const { return {data ? (*this)[row] : nullptr, stride}; }

  // The block that starts at a row and a column, hidden from the optimiser. It would otherwise keep
  // a pointer for each row of each array across the column loop, and spill vector registers to hold
  // them.
  INLINE Strided corner(int64_t row, int64_t d) const {
    Strided shifted{(*this)[row] + d, stride};
    asm("" : "+r"(shifted.data), "+r"(shifted.stride));
    return shifted;
  }
};

// A lane from each row of an array that is one number wide.
template <class T, class Extent>
INLINE Vec<Wide<T>> load_column(Strided<const T> rows, Extent extent) {
  if (rows.stride == 1) return load(rows.data, extent);
  T values[kLanes<Wide<T>>];
  for (int lane = 0; lane < lane_count<Wide<T>>(extent); ++lane) values[lane] = *rows[lane];
  return load(values, extent);
}

// Asks for N vectors. It cannot fault, so it may look past the last row.
template <int N = 1, class T>
INLINE void prefetch(const T* address) {
  constexpr int kLineBytes = 64;
  UNROLL for (size_t i = 0; i < N * sizeof(Stored<T>); i += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(address) + i);
  }
}

template <class T>
INLINE Strided<const T> typed(Rows rows) {
  return {static_cast<const T*>(rows.data), rows.stride};
}

template <class T>
INLINE Strided<T> typed(void* data, int64_t width) {
  return {static_cast<T*>(data), width};
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
