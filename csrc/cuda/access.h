// Quads, the four numbers that a thread works on at a time, and their loads and stores.
// T is the stored type and A the arithmetic one, float or double.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "../maths.h"
#include "kernels.h"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

namespace crosskern::cuda {

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Aligned so that it moves in one instruction.
template <class T, int N>
struct alignas(std::min<size_t>(16, N * sizeof(T))) Pack {
  DEVICE T& operator[](int i) { return values[i]; }
  DEVICE const T& operator[](int i) const { return values[i]; }

  T values[N];
};

template <class T>
using Quad = Pack<T, 4>;

constexpr int64_t quad_count(int64_t width) { return ceil_div(width, 4); }

template <class A, int N>
DEVICE Pack<A, N> operator+(Pack<A, N> a, Pack<A, N> b) {
  UNROLL for (int i = 0; i < N; ++i) a[i] += b[i];
  return a;
}

template <class A, int N>
DEVICE Pack<A, N> operator-(Pack<A, N> a, Pack<A, N> b) {
  UNROLL for (int i = 0; i < N; ++i) a[i] -= b[i];
  return a;
}

template <class A, int N>
DEVICE Pack<A, N> operator*(Pack<A, N> a, Pack<A, N> b) {
  UNROLL for (int i = 0; i < N; ++i) a[i] *= b[i];
  return a;
}

template <class A, int N>
DEVICE Pack<A, N> operator*(A factor, Pack<A, N> a) {
  UNROLL for (int i = 0; i < N; ++i) a[i] *= factor;
  return a;
}

template <class A, int N>
DEVICE void operator+=(Pack<A, N>& a, Pack<A, N> b) {
  a = a + b;
}

template <class A>
DEVICE void add_dot(A& sum, Quad<A> a, Quad<A> b) {
  UNROLL for (int i = 0; i < 4; ++i) sum += a[i] * b[i];
}

template <class To, class From, int N>
DEVICE Pack<To, N> convert(Pack<From, N> from) {
  Pack<To, N> to;
  UNROLL for (int i = 0; i < N; ++i) to[i] = To(from[i]);
  return to;
}

// Calls move(Pack<T, n>{}, offset) for each piece of the `left` elements at `address`, up to N.
// The pieces are the largest that the address allows, which all of a row's threads agree on.
template <class T, int N, class Move>
DEVICE void for_each_piece(const T* address, int64_t left, Move move) {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  if (N == 1 || (left >= N && bits % alignof(Pack<T, N>) == 0)) return move(Pack<T, N>{}, 0);
  if constexpr (N == 4) {
    if (bits % alignof(Pack<T, 2>) == 0 && (left >= 4 || left == 2)) {
      move(Pack<T, 2>{}, 0);
      if (left > 2) move(Pack<T, 2>{}, 2);
    } else {
      UNROLL for (int i = 0; i < N; ++i) {
        if (i < left) move(Pack<T, 1>{}, i);
      }
    }
  }
}

// Pack number `index` of a row, with zeros past the row's end.
template <int N = 4, class T>
DEVICE Pack<T, N> load_stored(const T* row, int64_t index, int64_t width) {
  Pack<T, N> result = {};
  const T* source = row + N * index;
  for_each_piece<T, N>(source, width - N * index, [&](auto piece, int offset) {
    piece = *reinterpret_cast<const decltype(piece)*>(source + offset);
    UNROLL for (int i = 0; i < int(sizeof(piece) / sizeof(T)); ++i) result[offset + i] = piece[i];
  });
  return result;
}

template <int N = 4, class T>
DEVICE Pack<Wide<T>, N> load(const T* row, int64_t index, int64_t width) {
  return convert<Wide<T>>(load_stored<N>(row, index, width));
}

template <class T, int N>
DEVICE void store(T* row, int64_t index, int64_t width, Pack<Wide<T>, N> value) {
  const Pack<T, N> stored = convert<T>(value);
  T* target = row + N * index;
  for_each_piece<T, N>(target, width - N * index, [&](auto piece, int offset) {
    UNROLL for (int i = 0; i < int(sizeof(piece) / sizeof(T)); ++i) piece[i] = stored[offset + i];
    *reinterpret_cast<decltype(piece)*>(target + offset) = piece;
  });
}

template <class T>
DEVICE const T* row_of(Rows rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

template <class T>
DEVICE T* row_of(void* data, int64_t row, int64_t width) {
  return static_cast<T*>(data) + row * width;
}

// Calls body(T{}).
template <class Body>
void with_stored_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kFloat64: return body(double{});
    case DType::kBFloat16: return body(__nv_bfloat16{});
    case DType::kFloat16: return body(__half{});
  }
}

}  // namespace crosskern::cuda
