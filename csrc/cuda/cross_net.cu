// The Cross stack in one pass. The equations are in cpu/cross_net.h.
//
// Backward factors delta_(l+1) as delta_L times the product of (1 + p_j) over j > l, so that a
// row's recurrences are done before the row is read.
#include "cross_rows.h"

namespace crosskern::cuda {
namespace {

template <class T>
KERNEL(2)
void forward(Workspace, CrossNetForward p, CrossTiling<T> tiling, Staged<CrossWeights<T>> weights) {
  using A = Wide<T>;
  const int64_t quads = quad_count(p.width);
  const Quad<A>*w = weights.get(), *c = w + p.layers * quads, *q = c + quads;
  for_each_tile(p.rows, tiling.rows, [&](int64_t first, int rows) {
    tiling.team.each(rows, [&](int64_t i, int lane) {
      const int64_t row = first + i;
      HeldRows<T, 1> x0({row_of<T>(p.x0, row)}, p.width, tiling.team, lane);
      A alpha = 1;
      for (int64_t l = 0; l < p.layers; l += 4) {
        Quad<A> dots = {};
        x0.visit([&](int64_t d, const auto& values) {
          UNROLL for (int n = 0; n < 4; ++n) {
            if (l + n < p.layers) add_dot(dots[n], values[0], w[(l + n) * quads + d]);
          }
        });
        dots = tiling.team.sum(dots);
        UNROLL for (int n = 0; n < 4; ++n) {
          if (l + n >= p.layers) break;
          advance_alpha(alpha, dots[n], q[l / 4][n]);
          if (p.dots && lane == 0) row_of<A>(p.dots, l + n, p.rows)[row] = dots[n];
        }
      }
      x0.visit([&](int64_t d, const auto& values) {
        store(row_of<T>(p.out, row, p.width), d, p.width, alpha * values[0] + c[d]);
      });
    });
  });
}

template <class A>
struct BackwardMemory {
  Region<A> delta, alpha;  // delta_L and alpha_L of each row of the tile
  Region<A> dp, dq;        // per row and layer, each divided by delta_L
  Region<A> dq_sums, sums, share;
};

// A thread to each row of the tile.
template <class A>
DEVICE void find_factors(const CrossNetBackward& p, const A* q, int64_t row, A& last_alpha, A* dp,
                         A* dq) {
  A alpha = 1, later = 1;
  for (int64_t l = 0; l < p.layers; ++l) {
    dp[l] = alpha;
    dq[l] = row_of<A>({p.dots, p.rows}, l)[row];
    advance_alpha(alpha, dq[l], q[l]);
  }
  last_alpha = alpha;
  for (int64_t l = p.layers - 1; l >= 0; --l) {
    const A dot = dq[l];
    dp[l] *= later;
    dq[l] = later;
    retreat_delta(later, dot);
  }
}

// The block's share of dw and db, from its sums.
template <class T, class A>
DEVICE void finish(const CrossNetBackward& p, const A* w, const A* sums, const A* dq, A* share) {
  const int64_t layers = p.layers, width = p.width;
  for (int64_t d = threadIdx.x; d < width && layers > 0; d += kThreads) {
    A c = 0, db = sums[layers * width + d];
    for (int64_t l = 0; l < layers; ++l) {
      share[l * width + d] = sums[l * width + d] + dq[l] * c;
      c += A(row_of<T>({p.bias, width}, l)[d]);
    }
    for (int64_t l = layers - 1; l >= 0; --l) {
      share[(layers + l) * width + d] = db;
      db += dq[l] * w[l * round_up(width, 4) + d];
    }
  }
}

template <class T>
KERNEL(sizeof(T) == 8 ? 1 : 2)
void backward(Workspace workspace, CrossNetBackward p, CrossTiling<T> tiling,
              Staged<CrossWeights<T>> weights, BackwardMemory<Wide<T>> memory) {
  using A = Wide<T>;
  const int64_t quads = quad_count(p.width), stride = round_up(p.layers, 4);
  const Quad<A>* w = weights.get();
  const A* q = reinterpret_cast<const A*>(w + (p.layers + 1) * quads);
  A *delta = workspace[memory.delta], *alpha = workspace[memory.alpha];
  A *dp = workspace[memory.dp], *dq = workspace[memory.dq], *dq_sums = workspace[memory.dq_sums];

  bool is_first = true;
  for_each_tile(p.rows, tiling.rows, [&](int64_t first, int rows) {
    if (const int i = threadIdx.x; i < rows) {
      find_factors(p, q, first + i, alpha[i], dp + i * stride, dq + i * stride);
    }
    __syncthreads();  // The teams read the factors.
    tiling.team.each(rows, [&](int64_t i, int lane) {
      const int64_t row = first + i;
      HeldRows<T, 2> held({row_of<T>(p.grad, row), row_of<T>(p.x0, row)}, p.width, tiling.team,
                          lane);
      A dot = 0;
      held.visit([&](int64_t, const auto& values) { add_dot(dot, values[0], values[1]); });
      dot = tiling.team.sum(dot);
      if (lane == 0) delta[i] = dot;
      if (!p.grad_x0) return;
      held.visit([&](int64_t d, const auto& values) {
        Quad<A> sum = alpha[i] * values[0];
        for (int64_t l = 0; l < p.layers; ++l) sum += dot * dp[i * stride + l] * w[l * quads + d];
        store(row_of<T>(p.grad_x0, row, p.width), d, p.width, sum);
      });
    });
    __syncthreads();
    if (p.grad_weight) {
      add_columns<T>(workspace[memory.sums], is_first, p.layers, p.width, p.x0, p.grad, first, rows,
                     delta, [&](int row, int64_t index) {
                       return reinterpret_cast<const Quad<A>*>(dp + row * stride)[index];
                     });
      for (int64_t l = threadIdx.x; l < p.layers; l += kThreads) {
        A sum = 0;
        for (int row = 0; row < rows; ++row) sum += delta[row] * dq[row * stride + l];
        dq_sums[l] = is_first ? sum : dq_sums[l] + sum;
      }
    }
    is_first = false;
    __syncthreads();
  });
  if (!p.grad_weight) return;
  finish<T>(p, reinterpret_cast<const A*>(w), workspace[memory.sums], dq_sums,
            workspace[memory.share]);
}

}  // namespace

void cross_net_forward(const CrossNetForward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    const CrossTiling<T> tiling(p.rows, p.width);
    Plan plan;
    const auto weights = plan.stage(CrossWeights<T>{p.weight, p.bias, p.layers, p.width});
    plan.run(forward<T>, tiling.tiles, p, tiling, weights);
  });
}

void cross_net_backward(const CrossNetBackward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    using A = Wide<T>;
    const CrossTiling<T> tiling(p.rows, p.width);
    const int64_t size = p.layers * p.width, factors = tiling.rows * round_up(p.layers, 4);
    const Gradients gradients{{p.grad_weight, p.grad_bias}, {size, size}};
    Plan plan;
    const auto weights = plan.stage(CrossWeights<T>{p.weight, p.bias, p.layers, p.width});
    const BackwardMemory<A> memory{
        plan.reserve<A>(tiling.rows),    plan.reserve<A>(tiling.rows),
        plan.reserve<A>(factors),        plan.reserve<A>(factors),
        plan.reserve<A>(p.layers),       plan.reserve<A>(p.grad_weight ? size + p.width : 0),
        plan.reserve_share<A>(gradients)};
    // A block's share is 2 L rows, so it should have more than that to sum.
    const int64_t blocks = std::min(tiling.tiles, ceil_div(p.rows, 2 * p.layers + 1));
    plan.run(backward<T>, blocks, p, tiling, weights, memory);
    plan.sum<T>(memory.share, gradients);
  });
}

}  // namespace crosskern::cuda
