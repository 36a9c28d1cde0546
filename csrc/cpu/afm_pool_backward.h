// AFM pooling, backward, from the saved attention a and ReLU pattern m. Nothing is computed again.
//
//   da = r (g . z) + the returned attention's gradient      ds = a (da - sum a da)
//   dz = r a g + ds sum_t m_t score_t W_t                   de_i += dz e_j,  de_j += dz e_i
//   G_t = sum ds m_t z      n_t = sum ds m_t                (over pairs and rows)
//   dW_t = score_t G_t      dbias_t = score_t n_t           dscore_t = W_t . G_t + bias_t n_t
#pragma once

#include "afm_softmax.h"
#include "afm_tables.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// da = g . z for a chunk's pairs, as (g e_i) . e_j.
template <class A>
NOINLINE void pair_gradients(const ChunkShape<A>& shape, const Slices<A>& e, const Slices<A>& grad,
                             int64_t rows, const Slices<A>& scratch, A* da) {
  constexpr int W = kLanes<A>;
  const int64_t fields = shape.fields, slices = shape.slices, count = rows * shape.pairs;
  const auto plain = e.slices(), weighted = scratch.slices();
  for (int64_t slice = 0; slice < slices; ++slice) {
    for (int64_t row = 0; row < rows; ++row) {
      const Vec<A> g = load(grad[slice] + row * W);
      for (int64_t i = row * fields * W; i < (row + 1) * fields * W; i += W) {
        store(weighted[slice] + i, g * load(plain[slice] + i));
      }
    }
  }
  for (int64_t first = 0; first < count; first += W) {
    const PairOffsets* offsets = shape.offsets.data() + first;
    Vec<A> sums[W];
    UNROLL for (int i = 0; i < W; ++i) sums[i] = Vec<A>{};
    for (int64_t slice = 0; slice < slices; ++slice) {
      UNROLL for (int i = 0; i < W; ++i) {
        sums[i] +=
            load(weighted[slice] + offsets[i].first) * load(plain[slice] + offsets[i].second);
      }
    }
    store(da + first, lane_sums(sums));
  }
}

// Adds sum ds m_t to the totals of one plane's units, with the lanes across the units.
template <class A>
NOINLINE void add_unit_sums(const uint16_t* bits, const A* ds, int64_t count, double* totals) {
  constexpr int W = kLanes<A>, N = kUnitsPerPlane / W, kChains = std::max(1, 8 / N);
  constexpr int64_t kSpan = 64 * kChains;
  for (int64_t first = 0; first < count; first += kSpan) {
    Vec<A> sums[kChains][N];
    UNROLL for (int i = 0; i < kChains * N; ++i) sums[i / N][i % N] = Vec<A>{};
    const int64_t last = std::min(first + kSpan, count);
    for_each_tile<kChains>(first, last, [&](auto chains, int64_t pair) INLINE_LAMBDA {
      UNROLL for (int c = 0; c < decltype(chains)::value; ++c) {
        UNROLL for (int n = 0; n < N; ++n) {
          sums[c][n] = add_where(bits[pair + c], n, sums[c][n], splat(ds[pair + c]));
        }
      }
    });
    A values[kUnitsPerPlane];
    UNROLL for (int n = 0; n < N; ++n) {
      UNROLL for (int c = 1; c < kChains; ++c) sums[0][n] += sums[c][n];
      store(values + n * W, sums[0][n]);
    }
    add_to(totals, values, kUnitsPerPlane);
  }
}

template <class T>
class AfmBackwardKernel {
  using A = Wide<T>;
  static constexpr int W = kLanes<A>;

  // The totals are G, as a vector per unit for each slice in turn, and then n.
  struct Workspace : Chunk<A> {
    Workspace(const AfmBackward& p, const ChunkShape<A>& shape, int64_t totals)
        : Chunk<A>(p, shape),
          grad(shape.rows, shape.slices),
          grad_e(shape.rows * shape.fields, shape.slices),
          da(shape.capacity),
          ds(shape.capacity),
          sums(totals) {}

    const Buffer<double>& totals() const { return sums; }

    Slices<A> grad, grad_e;
    Buffer<A> da, ds;
    Buffer<double> sums;
  };

 public:
  explicit AfmBackwardKernel(const AfmBackward& p)
      : p_(p),
        units_(round_up(std::max<int64_t>(p.units, 1), kPassStep)),
        tasks_(p.rows, pair_count(p.fields) * (ceil_div(p.width, W) * (units_ / 2 + 8) + 4)),
        shape_(p, tasks_.rows_per_task(), ceil_div(units_, 2 * kPassStep)),
        scaled_weights_(units_, p.grad_embeddings ? shape_.slices : 0),
        n_offset_(units_ * shape_.slices * W),
        vectors_(2, p.units) {
    vectors_.template fill<T>(0, 1, p.score);
    vectors_.template fill<T>(1, 1, p.bias);
    if (p.grad_embeddings) scale_weights();
  }

  void run() const {
    const int64_t totals = p_.grad_weight ? n_offset_ + bit_planes(p_.units) * kUnitsPerPlane : 0;
    const auto workspaces = tasks_.make<Workspace>(p_, shape_, totals);
    tasks_.run([&](int64_t task, int64_t begin, int64_t end) {
      workspaces[task].sums.clear();
      for (int64_t row = begin; row < end; row += shape_.rows) {
        run_chunk(workspaces[task], row, std::min(shape_.rows, end - row));
      }
    });
    if (p_.grad_weight) finish(merge_totals(workspaces));
  }

 private:
  void scale_weights() const {
    for (int64_t t = 0; t < units_; ++t) {
      for_each_vector<A>(0, p_.width, [&](int64_t k, auto extent) INLINE_LAMBDA {
        store(scaled_weights_[k / W] + t * W,
              t < p_.units ? without_tiny(vectors_[0][t] * weight(t, k, extent)) : Vec<A>{});
      });
    }
  }

  template <class Extent>
  INLINE Vec<A> weight(int64_t t, int64_t k, Extent extent) const {
    return without_tiny(load(typed<T>(Rows{p_.weight, p_.width})[t] + k, extent));
  }

  void run_chunk(const Workspace& work, int64_t first_row, int64_t rows) const {
    const int64_t fields = p_.fields, width = p_.width, pairs = shape_.pairs;
    const int64_t first = first_row * pairs, count = rows * pairs;
    const A* a = static_cast<const A*>(p_.attention) + first;
    A *da = work.da.data(), *ds = work.ds.data();

    work.template read_rows<T>(p_, first_row, rows);
    work.grad.fill(0, rows, typed<T>(p_.grad).from(first_row), width, nullptr);
    pair_gradients(shape_, work.e, work.grad, rows, work.grad_e, da);
    if (p_.seed) apply_dropout(p_, first, count, da, da);
    if (p_.grad_attention) {
      // An absent pair's attention is a constant, and the gradient of its logarithm is not finite.
      const A* extra = static_cast<const A*>(p_.grad_attention) + first;
      for_each_vector<A>(0, count, [=](int64_t i, auto extent) INLINE_LAMBDA {
        store(da + i, load(a + i, extent) != 0 ? load(da + i) + load(extra + i, extent) : Vec<A>{});
      });
    }
    softmax_backward(rows, pairs, a, da, ds);

    const A* pooling_weights = a;
    if (p_.seed && p_.grad_embeddings) {
      apply_dropout(p_, first, count, a, da);
      pooling_weights = da;
    }
    const Strided<const uint16_t> bits{p_.relu_bits + first, p_.rows * pairs};
    run_passes(work, rows, pooling_weights, bits);
    if (p_.grad_embeddings) {
      const auto target = typed<T>(p_.grad_embeddings, width).from(first_row * fields);
      work.grad_e.drain(rows * fields, target, width, work.presence.data());
    }
    for (int64_t plane = 0; p_.grad_weight && plane < bit_planes(p_.units); ++plane) {
      add_unit_sums(bits[plane], ds, count, &work.sums[n_offset_ + plane * kUnitsPerPlane]);
    }
  }

  void run_passes(const Workspace& work, int64_t rows, const A* pooling_weights,
                  Strided<const uint16_t> bits) const {
    for (int64_t slice = 0; slice < shape_.slices; ++slice) {
      A* grad_e = p_.grad_embeddings ? work.grad_e[slice] : nullptr;
      if (grad_e) std::fill_n(grad_e, rows * p_.fields * W, A{});
      for (int64_t t = 0; t < units_; t += kPassUnits) {
        const TablePass<A> pass{
            rows,
            p_.fields,
            work.e[slice],
            t == 0 ? work.grad[slice] : nullptr,
            grad_e,
            pooling_weights,
            work.ds.data(),
            bits.from(t / kUnitsPerPlane),
            {grad_e ? scaled_weights_[slice] + t * W : nullptr, W},
            {p_.grad_weight ? &work.sums[(slice * units_ + t) * W] : nullptr, W}};
        run_table_pass(pass, units_ - t);
      }
    }
  }

  void finish(double* totals) const {
    const int64_t width = p_.width;
    const A *score = vectors_[0], *bias = vectors_[1];
    double* n = totals + n_offset_;
    store_each(static_cast<T*>(p_.grad_bias), p_.units, [=](int64_t t) { return score[t] * n[t]; });

    for (int64_t t = 0; t < p_.units; ++t) {
      using Doubles = VectorOf<double, W>;
      Doubles dots = {};
      for_each_vector<A>(0, width, [&](int64_t k, auto extent) INLINE_LAMBDA {
        Doubles G;
        std::memcpy(&G, totals + k * units_ + t * W, sizeof(G));
        dots += G * __builtin_convertvector(weight(t, k, extent), Doubles);
        store(typed<T>(p_.grad_weight, width)[t] + k,
              __builtin_convertvector(G * double(score[t]), Vec<A>), extent);
      });
      n[t] *= bias[t];
      UNROLL for (int lane = 0; lane < W; ++lane) n[t] += dots[lane];
    }
    store_each(static_cast<T*>(p_.grad_score), p_.units, [=](int64_t t) { return n[t]; });
  }

  const AfmBackward& p_;
  int64_t units_;  // padded to whole passes
  Tasks tasks_;
  ChunkShape<A> shape_;
  Slices<A> scaled_weights_;
  int64_t n_offset_;
  Padded<A> vectors_;  // score and bias
};

}  // namespace crosskern::cpu::CROSSKERN_ISA
