// The softmax over each row's pairs, and its gradient, on a chunk's flat arrays.
//
// A row is written in whole vectors, and the next row overwrites the overrun. Input and output are
// separate arrays, since a load that straddles a recent store stalls.
#pragma once

#include "afm_chunk.h"
#include "lanes.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// Sums term(offset, extent) over a row's pairs into every lane, in spans to bound the rounding.
template <class A, class Term>
INLINE Vec<A> sum_over_pairs(int64_t pairs, Term term) {
  constexpr int64_t kSpan = 64 * kLanes<A>;
  Vec<A> total = {};
  for (int64_t first = 0; first < pairs; first += kSpan) {
    Vec<A> sum = {};
    for_each_vector<A>(first, std::min(first + kSpan, pairs),
                       [&](int64_t i, auto extent) INLINE_LAMBDA { sum += term(i, extent); });
    total += sum;
  }
  return sum_across(total);
}

// Sets the score of every pair with an absent field to minus infinity.
template <class A>
NOINLINE void mask_scores(const Presence<A>* presence, int64_t rows, int64_t fields, A* scores,
                          Presence<A>* pair_presence) {
  Presence<A>* next = pair_presence;
  for (int64_t row = 0; row < rows; ++row, presence += fields) {
    for (int64_t i = 0; i + 1 < fields; ++i) {
      const Presence<A> own = presence[i], *partners = presence + i + 1;
      const int64_t count = fields - i - 1;
      for (int64_t j = 0; j < count; j += kLanes<A>) {
        write(next + j, read<IntVec<A>>(partners + j) & own);
      }
      next += count;
    }
  }
  for (int64_t i = 0; i < next - pair_presence; i += kLanes<A>) {
    store(scores + i, read<IntVec<A>>(pair_presence + i) ? load(scores + i) : splat(-kInfinity<A>));
  }
}

// Rows fit in kRun lanes, unless that is all of them.
template <int kRun, class A>
NOINLINE void softmax_in_runs(int64_t rows, int64_t pairs, A* scores, A* scratch) {
  constexpr int W = kLanes<A>;
  using Run = VectorOf<A, kRun>;
  const int64_t last = kRun < W ? 0 : (pairs - 1) / W * W;
  const IntVec<A> in_row = lane_numbers<A>() < IntFor<A>(pairs - last);
  const Vec<A> lowest = splat(std::numeric_limits<A>::lowest());

  for (int64_t first = 0; first < rows * pairs; first += pairs) {
    const A* in = scores + first;
    Vec<A> top = max(in_row ? load(in + last) : lowest, lowest);
    for (int64_t i = 0; i < last; i += W) top = max(load(in + i), top);
    top = max_across<1, kRun>(top);
    for (int64_t i = 0; i <= last; i += W) {
      write(scratch + first + i, read<Run>(in + i) - read<Run>(&top));
    }
  }
  for (int64_t i = 0; i < rows * pairs; i += W) {
    store(scratch + i, exp_nonpositive(load(scratch + i)));
  }
  for (int64_t first = 0; first < rows * pairs; first += pairs) {
    const A* in = scratch + first;
    const auto term = [=](int64_t i, auto extent) INLINE_LAMBDA { return load(in + i, extent); };
    const Vec<A> sum = kRun < W ? sum_across<1, kRun>(in_row ? load(in) : Vec<A>{})
                                : sum_over_pairs<A>(pairs, term);
    // The top pair adds one, so only a row with no pair sums to less.
    const A scale = 1 / max(splat(A{1}), sum)[0];
    for (int64_t i = 0; i <= last; i += W) write(scores + first + i, read<Run>(in + i) * scale);
  }
}

// Turns scores into attention, in place. A row with no pair present gets zeros.
template <class A>
void softmax(int64_t rows, int64_t pairs, A* scores, A* scratch) {
  constexpr int kShort = std::min(4, kLanes<A>);
  if (pairs <= kShort) softmax_in_runs<kShort>(rows, pairs, scores, scratch);
  else softmax_in_runs<kLanes<A>>(rows, pairs, scores, scratch);
}

// ds = a (da - sum a da)
template <class A>
NOINLINE void softmax_backward(int64_t rows, int64_t pairs, const A* a, const A* da, A* ds) {
  for (int64_t row = 0; row < rows; ++row, a += pairs, da += pairs, ds += pairs) {
    const Vec<A> mean = sum_over_pairs<A>(pairs, [=](int64_t i, auto extent) INLINE_LAMBDA {
      return load(a + i, extent) * load(da + i, extent);
    });
    for_each_vector<A>(0, pairs, [=](int64_t i, auto extent) INLINE_LAMBDA {
      store(ds + i, load(a + i, extent) * (load(da + i, extent) - mean));
    });
  }
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
