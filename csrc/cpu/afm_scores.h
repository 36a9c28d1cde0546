// AFM's attention network:  s = score . relu(W z + bias),  z = e_i e_j.  W: (T, K)
//
// A register tile is some pairs by a panel of hidden units, with the lanes across the units: a
// step over k multiplies one row of the panel by a broadcast z[k]. No K wastes a lane, and a
// comparison gives the ReLU's bits in the order in which they are saved.
#pragma once

#include "afm_chunk.h"
#include "dense_copy.h"

namespace crosskern::cpu::CROSSKERN_ISA {

template <class A>
class AttentionNetwork {
  static constexpr int W = kLanes<A>;
  // A panel covers whole planes of ReLU bits.
  static constexpr int kPanelVectors = std::max(2, kUnitsPerPlane / W);
  static constexpr int kPanelUnits = kPanelVectors * W;
  static constexpr int kAccumulators = kRegisters * 3 / 4;

 public:
  // A panel is K rows of weights, a row of biases and a row of scores.
  explicit AttentionNetwork(const AfmInputs& p)
      : width_(p.width),
        units_(std::max<int64_t>(p.units, 1)),
        panel_size_((p.width + 2) * kPanelUnits),
        panels_(ceil_div(units_, kPanelUnits) * panel_size_) {}

  template <class T>
  void pack(const AfmInputs& p) const {
    const auto weight = typed<T>(Rows{p.weight, width_});
    for (int64_t t = 0; t < round_up(units_, kPanelUnits); t += W) {
      const Strided<A> panel{&panels_[t / kPanelUnits * panel_size_ + t % kPanelUnits],
                             kPanelUnits};
      const int64_t units = std::clamp<int64_t>(p.units - t, 0, W);
      IntVec<A> tiny_bits = {};
      const auto note = [&](Vec<A> v) INLINE_LAMBDA { tiny_bits |= is_tiny(v) & (IntVec<A>)v; };
      for_each_vector<A>(0, width_, [&](int64_t k, auto extent) INLINE_LAMBDA {
        Vec<A> block[W];
        load_transposed(weight.corner(t, k), units, extent, block);
        UNROLL for (int i = 0; i < W; ++i) {
          note(block[i]);
          if (k + i < width_) store(panel[k + i], block[i]);
        }
      });
      store(panel[width_], Vec<A>{});
      store(panel[width_ + 1], Vec<A>{});
      if (units == 0) continue;
      if (p.bias) convert(panel[width_], static_cast<const T*>(p.bias) + t, units);
      convert(panel[width_ + 1], static_cast<const T*>(p.score) + t, units);
      note(load(panel[width_]));
      note(load(panel[width_ + 1]));
      if (positive_bits(tiny_bits ? splat(A{1}) : Vec<A>{})) drop_tiny_weights(panel);
    }
    if (!is_narrow()) return;
    const Strided<A> panel{panels_.data(), kPanelUnits};
    for (int64_t k = 0; k < width_; k += 2) {
      store(panel[k], shuffle<Zip>(load(panel[k]), k + 1 < width_ ? load(panel[k + 1]) : Vec<A>{}));
    }
  }

  // Scores the first `count` pairs of a chunk, and with non-null `bits` notes which units were on.
  // `z` has room for kBlockPairs vectors per slice. Outputs are overrun up to a whole block.
  NOINLINE void score(const ChunkShape<A>& shape, const Slices<A>& e, int64_t count, A* z,
                      A* scores, Strided<uint16_t> bits) const {
    for (int64_t first = 0; first < count; first += kBlockPairs) {
      const int pairs = std::min<int64_t>(kBlockPairs, round_up(count - first, kTallestTile));
      multiply_pairs(shape, e, shape.offsets.data() + first, pairs, z);
      Vec<A> partial[kBlockPairs];
      if (pairs < kBlockPairs) std::fill(partial + pairs, partial + kBlockPairs, Vec<A>{});
      if (bits.data) run_panels<true>(z, pairs, partial, {bits.data + first, bits.stride});
      else run_panels<false>(z, pairs, partial, bits);
      for (int i = 0; i < pairs; i += W) {
        Vec<A> group[W];
        UNROLL for (int lane = 0; lane < W; ++lane) group[lane] = partial[i + lane];
        store(scores + first + i, lane_sums(group));
      }
    }
  }

 private:
  static constexpr int kTallestTile = 12;

  static constexpr A kLift = 0x1p64;

  static INLINE IntVec<A> is_tiny(Vec<A> weights) {
    return is_smaller_than(weights, std::numeric_limits<A>::min() * kLift);
  }

  // Which pairs turn a unit on decides its gradient, however small the unit. So one that is tiny
  // throughout is first scaled up, and its score down, by a power of two.
  INLINE void drop_tiny_weights(Strided<A> panel) const {
    IntVec<A> is_lifted = IntVec<A>{} - 1;
    for (int64_t k = 0; k <= width_; ++k) is_lifted &= is_tiny(load(panel[k]));
    for (int64_t k = 0; k <= width_ + 1; ++k) {
      const Vec<A> value = load(panel[k]);
      const Vec<A> lifted = (is_lifted ? value : Vec<A>{}) * (k <= width_ ? kLift : 1 / kLift);
      store(panel[k], without_tiny(is_lifted ? lifted : value));
    }
  }

  // Units that fill only half a vector take two values of k in a step, in alternate lanes.
  bool is_narrow() const { return sizeof(A) == 4 && units_ <= W / 2; }

  template <int kSteps>
  static INLINE Vec<A> broadcast(const A* z) {
    if constexpr (kSteps == 1) return splat(*z);
    else return (Vec<A>)(Vec<int64_t>{} + read<int64_t>(z));
  }

  static INLINE void multiply_pairs(const ChunkShape<A>& shape, const Slices<A>& e,
                                    const PairOffsets* offsets, int pairs, A* z) {
    for (int64_t slice = 0; slice < shape.slices; ++slice, z += kBlockPairs * W) {
      const A* values = e[slice];
      for (int first = 0; first < pairs; first += kTallestTile) {
        UNROLL for (int i = first; i < first + kTallestTile; ++i) {
          store(z + i * W, load(values + offsets[i].first) * load(values + offsets[i].second));
        }
      }
    }
  }

  template <bool kSaveBits>
  INLINE void run_panels(const A* z, int pairs, Vec<A>* partial, Strided<uint16_t> bits) const {
    const A* panel = panels_.data();
    if (is_narrow()) return run_panel<1, kSaveBits, 2>(panel, true, z, pairs, partial, bits);
    for (int64_t t = 0; t < units_; t += kPanelUnits, panel += panel_size_) {
      const auto planes = bits.from(t / kUnitsPerPlane);
      if (units_ - t > kPanelUnits / 2) {
        run_panel<kPanelVectors, kSaveBits>(panel, t == 0, z, pairs, partial, planes);
      } else {
        run_panel<kPanelVectors / 2, kSaveBits>(panel, t == 0, z, pairs, partial, planes);
      }
    }
  }

  // Adds score * relu(hidden) of a panel's first N vectors to each pair's partial sums.
  template <int N, bool kSaveBits, int kSteps = 1>
  NOINLINE void run_panel(const A* panel, bool is_first, const A* z, int pairs, Vec<A>* partial,
                          Strided<uint16_t> bits) const {
    constexpr int M = std::min(kTallestTile, kAccumulators / N);
    static_assert(kTallestTile % M == 0);
    const int64_t width = width_;
    const A *bias = panel + width * kPanelUnits, *score = bias + kPanelUnits;

    for (int first = 0; first < pairs; first += M) {
      Vec<A> hidden[M][N];
      UNROLL for (int i = 0; i < M * N; ++i) {
        hidden[i / N][i % N] = kSteps == 1 ? load(bias + i % N * W) : Vec<A>{};
      }
      const A *weights = panel, *slice = z + first * W;
      for (int64_t left = width; left > 0; left -= W, slice += kBlockPairs * W) {
        const A *column = slice, *end = slice + std::min<int64_t>(left, W);
        do {
          Vec<A> w[N];
          UNROLL for (int n = 0; n < N; ++n) w[n] = load(weights + n * W);
          UNROLL for (int m = 0; m < M; ++m) {
            UNROLL for (int n = 0; n < N; ++n) hidden[m][n] +=
                broadcast<kSteps>(column + m * W) * w[n];
          }
          weights += kSteps * kPanelUnits;
        } while ((column += kSteps) < end);
      }
      if constexpr (kSteps == 2) {
        UNROLL for (int m = 0; m < M; ++m) {
          const Vec<A> both = hidden[m][0], none = {};
          hidden[m][0] =
              shuffle<Unzip<false>>(both, none) + shuffle<Unzip<true>>(both, none) + load(bias);
        }
      }

      Vec<A> s[N];
      UNROLL for (int n = 0; n < N; ++n) s[n] = load(score + n * W);
      UNROLL for (int m = 0; m < M; ++m) {
        Vec<A> sum = is_first ? Vec<A>{} : partial[first + m];
        UNROLL for (int n = 0; n < N; ++n) sum += max(Vec<A>{}, hidden[m][n]) * s[n];
        partial[first + m] = sum;
        if constexpr (kSaveBits) save_bits(hidden[m], bits.data + first + m, bits.stride);
      }
    }
  }

  template <int N>
  static INLINE void save_bits(const Vec<A> (&hidden)[N], uint16_t* target, int64_t plane_stride) {
    constexpr int kPerPlane = std::min(N, kUnitsPerPlane / W);
    UNROLL for (int n = 0; n < N; n += kPerPlane, target += plane_stride) {
      uint32_t plane = 0;
      UNROLL for (int i = 0; i < kPerPlane; ++i) plane |= positive_bits(hidden[n + i]) << (i * W);
      *target = plane;
    }
  }

  int64_t width_, units_, panel_size_;
  Buffer<A> panels_;
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
