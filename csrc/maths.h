// Definitions that every C++ back end must agree on.
#pragma once

#include <cstdint>

namespace crosskern {

constexpr int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

constexpr int64_t pair_count(int64_t fields) { return fields * (fields - 1) / 2; }

// Pairs i < j go (0, 1), (0, 2), ..., (1, 2), ... With 65,536 fields, the product fits 32 bits.
constexpr uint32_t pair_index(uint32_t i, uint32_t j, uint32_t fields) {
  return i * (2 * fields - i - 1) / 2 + (j - i - 1);
}

// The Cross stack's recurrences over layers (see cpu/cross_net.h), for a number or a vector of
// them. A vector goes by reference, since its size may be past what this header is compiled for.
template <class V, class A>
__attribute__((always_inline)) constexpr void advance_alpha(V& alpha, const V& p, A q) {
  alpha = alpha * (1 + p) + q;
}

template <class V>
__attribute__((always_inline)) constexpr void retreat_delta(V& delta, const V& p) {
  delta += delta * p;
}

constexpr int kUnitsPerPlane = 16;

// At least one, so that T = 0 needs no path of its own.
constexpr int64_t bit_planes(int64_t units) {
  return units == 0 ? 1 : ceil_div(units, kUnitsPerPlane);
}

// The same draws as crosskern/_dropout.py.
class Dropout {
 public:
  constexpr Dropout(int64_t seed, double p)
      : seed_low_(static_cast<uint32_t>(seed)),
        seed_high_(static_cast<uint32_t>(seed >> 32)),
        threshold_(static_cast<int32_t>(p * (1 << 24))),
        scale_(p < 1 ? 1 / (1 - p) : 0) {}

  // `index` is row * P + pair.
  constexpr bool keeps(uint32_t index_low, uint32_t index_high) const {
    const uint32_t draw = mix(mix(index_low + seed_low_) ^ (index_high + seed_high_));
    return static_cast<int32_t>(draw >> 8) >= threshold_;
  }

  constexpr double scale() const { return scale_; }

 private:
  static constexpr uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x21f0aaadu;
    x = (x ^ (x >> 15)) * 0x735a2d97u;
    return x ^ (x >> 15);
  }

  uint32_t seed_low_, seed_high_;
  int32_t threshold_;
  double scale_;
};

}  // namespace crosskern
