// The two products of AFM's backward pass with the ReLU's 0/1 pattern m, as table look-ups:
//
//   dz = r a g + ds sum_t m_t (score_t W_t)      G_t = sum ds m_t z
//
// Four hidden units have 16 patterns. A table holds the sum of score_t W_t for each, and a bucket
// collects ds z for each, so a pair costs T / 4 additions where it would cost T multiply-adds.
// One pass covers a vector of K and up to 32 units, which keeps tables and buckets within 16 KiB.
// Groups of eight units would halve the additions, but would not fit the first-level cache.
#pragma once

#include "afm_chunk.h"

namespace crosskern::cpu::CROSSKERN_ISA {

constexpr int kGroupUnits = 4, kPatterns = 1 << kGroupUnits;
constexpr int kPassUnits = 2 * kUnitsPerPlane;

template <class A>
struct TablePass {
  int64_t rows, fields;
  const A *e, *grad;  // one slice of each; `grad` is null when an earlier pass has added r a g
  A* grad_e;
  const A *pooling_weights, *ds;  // r a and ds, per pair
  Strided<const uint16_t> bits;
  Strided<const A> scaled_weights;  // score_t W_t, from this pass's first unit and column on
  Strided<double> totals;           // G, likewise
};

template <class A, int kGroups, bool kInputs, bool kWeights>
class PatternTables {
  static constexpr int W = kLanes<A>;
  // Buckets move into the float64 totals this often, which bounds their rounding error.
  static constexpr int64_t kPairsPerFold = 640;

 public:
  static NOINLINE void run(const TablePass<A>& pass) {
    PatternTables tables;
    if constexpr (kInputs) tables.tabulate(pass.scaled_weights);
    if constexpr (kWeights) tables.clear_buckets();
    tables.walk(pass);
    if constexpr (kWeights) tables.fold(pass.totals);
  }

 private:
  INLINE void tabulate(Strided<const A> scaled_weights) {
    for (int group = 0; group < kGroups; ++group) {
      Vec<A> sums[kPatterns];
      sums[0] = Vec<A>{};
      UNROLL for (int bit = 0; bit < kGroupUnits; ++bit) {
        const Vec<A> weight = load(scaled_weights[group * kGroupUnits + bit]);
        UNROLL for (int low = 0; low < 1 << bit; ++low) sums[(1 << bit) + low] = sums[low] + weight;
      }
      UNROLL for (int i = 0; i < kPatterns; ++i) sums_[group][i] = sums[i];
    }
  }

  INLINE void clear_buckets() {
    for (int group = 0; group < kGroups; ++group) {
      UNROLL for (int i = 0; i < kPatterns; ++i) buckets_[group][i] = Vec<A>{};
    }
  }

  // The top unit's sum is that of the upper half; adding the halves then removes that unit.
  NOINLINE void fold(Strided<double> totals) const {
    for (int group = 0; group < kGroups; ++group) {
      Vec<A> buckets[kPatterns];
      UNROLL for (int i = 0; i < kPatterns; ++i) buckets[i] = buckets_[group][i];
      UNROLL for (int bit = kGroupUnits - 1; bit >= 0; --bit) {
        Vec<A> sum = buckets[1 << bit];
        UNROLL for (int low = 1; low < 1 << bit; ++low) {
          sum += buckets[(1 << bit) + low];
          buckets[low] += buckets[(1 << bit) + low];
        }
        using Doubles = VectorOf<double, W>;
        double* total = totals[group * kGroupUnits + bit];
        Doubles wide;
        std::memcpy(&wide, total, sizeof(wide));
        wide += __builtin_convertvector(sum, Doubles);
        std::memcpy(total, &wide, sizeof(wide));
      }
    }
  }

  INLINE void walk(const TablePass<A> pass) {
    int64_t pair = 0, next_fold = kPairsPerFold;
    for (int64_t row = 0; row < pass.rows; ++row) {
      const int64_t begin = row * pass.fields * W, end = begin + pass.fields * W;
      const Vec<A> g = pass.grad ? load(pass.grad + row * W) : Vec<A>{};
      for (int64_t i = begin; i + W < end; i += W) {
        if (kWeights && pair > next_fold) {
          fold(pass.totals);
          clear_buckets();
          next_fold = pair + kPairsPerFold;
        }
        const Vec<A> e_i = load(pass.e + i);
        Vec<A> grad_i = {};
        for (int64_t j = i + W; j < end; j += W, ++pair) {
          const Vec<A> e_j = load(pass.e + j), ds = splat(pass.ds[pair]);
          const Vec<A> through_relu = visit(pass.bits, pair, ds * e_i * e_j);
          if constexpr (kInputs) {
            const Vec<A> dz = pass.pooling_weights[pair] * g + ds * through_relu;
            grad_i += dz * e_j;
            store(pass.grad_e + j, load(pass.grad_e + j) + dz * e_i);
          }
        }
        if constexpr (kInputs) store(pass.grad_e + i, load(pass.grad_e + i) + grad_i);
      }
    }
  }

  // Adds ds z to the pair's buckets, and returns the sum of its table entries.
  INLINE Vec<A> visit(Strided<const uint16_t> bits, int64_t pair, Vec<A> ds_z) {
    constexpr int kPlaneGroups = kUnitsPerPlane / kGroupUnits;
    Vec<A> sum = {};
    uint64_t offsets = 0;
    UNROLL for (int group = 0; group < kGroups; ++group) {
      if (group % kPlaneGroups == 0) offsets = bits[group / kPlaneGroups][pair] * sizeof(Vec<A>);
      const uint64_t offset =
          (offsets >> (group % kPlaneGroups * kGroupUnits)) & ((kPatterns - 1) * sizeof(Vec<A>));
      if constexpr (kInputs) sum = group ? sum + at(sums_[group], offset) : at(sums_[0], offset);
      if constexpr (kWeights) at(buckets_[group], offset) += ds_z;
    }
    return sum;
  }

  // Byte offsets save a shift per look-up.
  static INLINE Vec<A>& at(Vec<A>* table, uint64_t offset) {
    return *reinterpret_cast<Vec<A>*>(reinterpret_cast<char*>(table) + offset);
  }

  Vec<A> sums_[kGroups][kPatterns], buckets_[kGroups][kPatterns];
};

// Passes are built for multiples of this many units.
constexpr int kPassStep = 2 * kGroupUnits;

template <class A>
void run_table_pass(const TablePass<A>& pass, int64_t units) {
  with_wanted(pass.grad_e, pass.totals.data, [&](auto inputs, auto weights) {
    with_constant<kPassUnits / kPassStep>(units / kPassStep, [&](auto steps) {
      PatternTables<A, steps() * kPassStep / kGroupUnits, inputs(), weights()>::run(pass);
    });
  });
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
