// Vector types and arithmetic, in GCC/Clang vector extensions. Intrinsics appear only where the
// compilers do not find the one instruction that does the job.
#pragma once

#include "prelude.h"

namespace crosskern::cpu::CROSSKERN_ISA {

constexpr int kVectorBytes = CROSSKERN_VECTOR_BYTES;
#if CROSSKERN_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

template <class A, int N>
struct VectorType {
  typedef A type __attribute__((vector_size(N * sizeof(A))));
};
template <class A, int N>
using VectorOf = typename VectorType<A, N>::type;

// A is the arithmetic type throughout: float or double.
template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);
template <class A>
using Vec = VectorOf<A, kLanes<A>>;
template <class A>
using IntFor = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;
template <class A>
using IntVec = Vec<IntFor<A>>;
template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

template <int N>
using Int = std::integral_constant<int, N>;

template <class A>
constexpr A kInfinity = std::numeric_limits<A>::infinity();

template <class A>
INLINE Vec<A> splat(A value) {
  return value - Vec<A>{};
}

template <class V>
INLINE V read(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof(V));
  return value;
}

template <class V>
INLINE void write(void* target, V value) {
  std::memcpy(target, &value, sizeof(V));
}

template <class A>
INLINE IntVec<A> lane_numbers() {
  IntVec<A> numbers{};
  UNROLL for (int lane = 0; lane < kLanes<A>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Gives b where either is NaN.
template <class V>
INLINE V max(V a, V b) {
  [[maybe_unused]] constexpr bool kFloat = sizeof(Element<V>) == 4;
#if defined(CROSSKERN_AVX512)
  if constexpr (kFloat) return _mm512_max_ps(a, b);
#elif defined(CROSSKERN_AVX2)
  if constexpr (kFloat) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// Compares bits, which costs nothing extra for a denormal. NaN is not below any bound.
template <class V>
INLINE IntVec<Element<V>> is_smaller_than(V v, Element<V> bound) {
  using Bits = IntVec<Element<V>>;
  return ((Bits)v & std::numeric_limits<Element<Bits>>::max()) < (Bits)splat(bound);
}

// Weight decay leaves denormals, and Intel's cores take over 100 cycles to multiply one or to
// produce one. So the kernels' copies of the weights drop what is within 2^16 of that range.
template <class V>
INLINE V without_tiny(V weights) {
  using A = Element<V>;
  return is_smaller_than(weights, std::numeric_limits<A>::min() * A(1 << 16)) ? V{} : weights;
}

// Bit i says that lane i is above zero.
template <class V>
INLINE uint32_t positive_bits(V v) {
  [[maybe_unused]] constexpr bool kFloat = sizeof(Element<V>) == 4;
#if defined(CROSSKERN_AVX512)
  if constexpr (kFloat) return _mm512_cmp_ps_mask(v, V{}, _CMP_GT_OQ);
  else return _mm512_cmp_pd_mask(v, V{}, _CMP_GT_OQ);
#elif defined(CROSSKERN_AVX2)
  if constexpr (kFloat) return _mm256_movemask_ps((V)(v > 0));
  else return _mm256_movemask_pd((V)(v > 0));
#elif defined(__x86_64__) && CROSSKERN_VECTOR_BYTES == 16
  if constexpr (kFloat) return _mm_movemask_ps((V)(v > 0));
  else return _mm_movemask_pd((V)(v > 0));
#else
  const auto weights = (v > 0) & (1 << lane_numbers<Element<V>>());
  uint32_t bits = 0;
  UNROLL for (int lane = 0; lane < kLanes<Element<V>>; ++lane) bits += weights[lane];
  return bits;
#endif
}

// Adds `term` in each lane i whose bit, number vector * lanes + i, is set.
template <class V>
INLINE V add_where(uint16_t bits, int vector, V sum, V term) {
  using A = Element<V>;
#if defined(CROSSKERN_AVX512)
  if constexpr (sizeof(A) == 4) return _mm512_mask_add_ps(sum, bits, sum, term);
#endif
  const IntVec<A> own = 1 << (lane_numbers<A>() + vector * kLanes<A>);
  return sum + (V)((IntVec<A>)term & ((own & bits) == own));
}

// exp(x) for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2. Results near the denormals become zero.
template <class V>
INLINE V exp_nonpositive(V x) {
  using A = Element<V>;
  using Bits = Vec<std::make_unsigned_t<IntFor<A>>>;
  using Limits = std::numeric_limits<A>;
  constexpr int kMantissa = Limits::digits - 1;
  constexpr int kDegree = sizeof(A) == 4 ? 7 : 13;
  constexpr double kLn2 = 0.6931471805599453;
  constexpr A kLn2High = 0.693359375, kLn2Low = -2.1219444005469058e-4;
  // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
  constexpr A kShift = A(int64_t{3} << (kMantissa - 1)) + (Limits::max_exponent - 1);

  const V shifted = x * A(1 / kLn2) + kShift;
  const V n = shifted - kShift;
  const V r = x - n * kLn2High - n * kLn2Low;
  double coefficient = 1;
  UNROLL for (int i = 2; i <= kDegree; ++i) coefficient /= i;
  V series = splat(A(coefficient));
  UNROLL for (int i = kDegree; i > 0; --i) series = series * r + A(coefficient *= i);
  const V result = series * (V)((Bits)shifted << kMantissa);
  return x < A(Limits::min_exponent * kLn2) ? V{} : result;
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
