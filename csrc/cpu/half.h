// Conversions between the 16-bit formats and float32, rounding to nearest even.
#pragma once

#include "simd.h"

namespace crosskern::cpu::CROSSKERN_ISA {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// T is the stored type throughout.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = VectorOf<uint16_t, kLanes<float>>;

INLINE Words to_words(Halves halves) {
#if defined(CROSSKERN_AVX512)
  return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(CROSSKERN_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

INLINE Halves high_halves(Words words) {
#if defined(CROSSKERN_AVX512)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)(words >> 16));
#elif defined(CROSSKERN_AVX2)
  const __m256i low = (__m256i)(words >> 16);
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
  return __builtin_convertvector(words >> 16, Halves);
#endif
}

INLINE Floats widen(Halves halves, BFloat16) { return (Floats)(to_words(halves) << 16); }

INLINE Halves narrow(Floats v, BFloat16) {
  const Words bits = (Words)v;
  // Rounding could carry out of a NaN. Arithmetic gives quiet ones, which survive truncation.
  return high_halves(v == v ? bits + (0x7fff + ((bits >> 16) & 1)) : bits);
}

INLINE Floats widen(Halves halves, Float16) {
#if defined(CROSSKERN_AVX512)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(CROSSKERN_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)halves);
#else
  const Words bits = to_words(halves);
  const auto size = (IntVec<float>)(bits & 0x7fff);
  const Words moved = (Words)size << 13;
  const Words denormal = (Words)(__builtin_convertvector(size, Floats) * 0x1p-24f);
  const Words finite = size < 0x400 ? denormal : moved + ((127 - 15) << 23);
  return (Floats)((size < 0x7c00 ? finite : moved | 0x7f800000) | (bits >> 15 << 31));
#endif
}

INLINE Halves narrow(Floats v, Float16) {
#if defined(CROSSKERN_AVX512)
  return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(CROSSKERN_AVX2)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Halves)vcvt_f16_f32((float32x4_t)v);
#else
  const Words bits = (Words)v & 0x7fffffff;
  const Floats size = (Floats)bits;
  // The last place of 0.5f is float16's smallest denormal, so this addition does the rounding.
  const Words denormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  const Words normal = (bits - ((127 - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Words not_finite = v == v ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words rounded = size < 0x1p-14f ? denormal : size < 0x1p16f ? normal : not_finite;
  return high_halves(rounded << 16 | ((Words)v ^ bits));
#endif
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
