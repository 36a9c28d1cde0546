// Operations across the lanes of vectors: sums, maxima and transposes.
#pragma once

#include "simd.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, class V, int... kLane>
INLINE V shuffle(V a, V b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, IntVec<Element<V>>{Pick::lane(kLane, sizeof...(kLane))...});
#endif
}

template <class Pick, class V>
INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

// Lane i of the result is v[lanes[i]].
template <class V>
INLINE V permute(V v, IntVec<Element<V>> lanes) {
#if defined(__clang__)
  V result = {};
  UNROLL for (int i = 0; i < kLanes<Element<V>>; ++i) result[i] = v[lanes[i]];
  return result;
#else
  return __builtin_shuffle(v, lanes);
#endif
}

// With lanes in runs of kRun: the even (or odd) runs of a and of b, in turns.
template <int kRun, bool kOdd>
struct Interleave {
  static constexpr int lane(int i, int lanes) {
    return (i & ~kRun) + (kOdd ? kRun : 0) + (i & kRun ? lanes : 0);
  }
};

// The lanes of the lower halves of a and of b, in turns.
struct Zip {
  static constexpr int lane(int i, int lanes) { return i / 2 + (i % 2 ? lanes : 0); }
};

// The even (or odd) lanes of a, and then those of b.
template <bool kOdd>
struct Unzip {
  static constexpr int lane(int i, int) { return 2 * i + kOdd; }
};

template <int kRun>
struct SwapRuns {
  static constexpr int lane(int i, int) { return i ^ kRun; }
};

// Each lane gets the sum of its run of kEnd lanes: by default, of all.
template <int kRun = 1, int kEnd = 64, class V>
INLINE V sum_across(V v) {
  if constexpr (kRun >= std::min(kEnd, kLanes<Element<V>>)) return v;
  else return sum_across<2 * kRun, kEnd>(v + shuffle<SwapRuns<kRun>>(v, v));
}

template <int kRun = 1, int kEnd = 64, class V>
INLINE V max_across(V v) {
  if constexpr (kRun >= std::min(kEnd, kLanes<Element<V>>)) return v;
  else return max_across<2 * kRun, kEnd>(max(v, shuffle<SwapRuns<kRun>>(v, v)));
}

template <int kRun, class V>
INLINE void merge_sums(V* v) {
  if constexpr (kRun > 0) {
    UNROLL for (int i = 0; i < kRun; ++i) {
      v[i] = shuffle<Interleave<kRun, false>>(v[i], v[i + kRun]) +
             shuffle<Interleave<kRun, true>>(v[i], v[i + kRun]);
    }
    merge_sums<kRun / 2>(v);
  }
}

// Lane i of the result is the sum of v[i]: three operations a vector. Overwrites v.
template <int N, class V>
INLINE VectorOf<Element<V>, N> lane_sums(V (&v)[N]) {
  static_assert(N <= kLanes<Element<V>> && (N & (N - 1)) == 0);
  merge_sums<N / 2>(v);
  const V sums = sum_across<N>(v[0]);
  return read<VectorOf<Element<V>, N>>(&sums);
}

template <int kRun = 1, int N, class V>
INLINE void transpose(V (&v)[N]) {
  static_assert(N == kLanes<Element<V>>);
  if constexpr (kRun < N) {
    UNROLL for (int i = 0; i < N; ++i) {
      if (i & kRun) continue;
      const V a = v[i], b = v[i + kRun];
      v[i] = shuffle<Interleave<kRun, false>>(a, b);
      v[i + kRun] = shuffle<Interleave<kRun, true>>(a, b);
    }
    transpose<2 * kRun>(v);
  }
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
