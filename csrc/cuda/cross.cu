// One Cross layer. The equations are in cpu/cross.h.
#include "cross_rows.h"

namespace crosskern::cuda {
namespace {

template <class T>
KERNEL(2)
void forward(Workspace, CrossForward p, CrossTiling<T> tiling, Staged<CrossWeights<T>> weights) {
  using A = Wide<T>;
  const Quad<A>*w = weights.get(), *bias = w + quad_count(p.width);
  for_each_tile(p.rows, tiling.rows, [&](int64_t first, int rows) {
    tiling.team.each(rows, [&](int64_t i, int lane) {
      const int64_t row = first + i;
      HeldRows<T, 2> held({row_of<T>(p.x0, row), row_of<T>(p.x, row)}, p.width, tiling.team, lane);
      A s = 0;
      held.visit([&](int64_t d, const auto& values) { add_dot(s, values[1], w[d]); });
      s = tiling.team.sum(s);
      held.visit([&](int64_t d, const auto& values) {
        const Quad<A> out = s * values[0] + bias[d];
        store(row_of<T>(p.out, row, p.width), d, p.width, p.residual ? out + values[1] : out);
      });
    });
  });
}

template <class T>
KERNEL(2)
void backward(Workspace workspace, CrossBackward p, CrossTiling<T> tiling,
              Staged<CrossWeights<T>> weights, Region<Wide<T>> ds_region, Region<Wide<T>> share) {
  using A = Wide<T>;
  const Quad<A>* w = weights.get();
  A* ds = workspace[ds_region];
  bool is_first = true;
  for_each_tile(p.rows, tiling.rows, [&](int64_t first, int rows) {
    tiling.team.each(rows, [&](int64_t i, int lane) {
      const int64_t row = first + i;
      HeldRows<T, 2> held({row_of<T>(p.grad, row), row_of<T>(p.x0, row)}, p.width, tiling.team,
                          lane);
      HeldRows<T, 1> x({row_of<T>(p.x, row)}, p.width, tiling.team, lane);
      Pack<A, 2> dots = {};  // s and ds
      if (p.grad_x0) {
        x.visit([&](int64_t d, const auto& values) { add_dot(dots[0], values[0], w[d]); });
      }
      held.visit([&](int64_t, const auto& values) { add_dot(dots[1], values[0], values[1]); });
      dots = tiling.team.sum(dots);
      if (lane == 0) ds[i] = dots[1];
      held.visit([&](int64_t d, const auto& values) {
        const Quad<A> g = values[0], dx = dots[1] * w[d];
        if (p.grad_x0) store(row_of<T>(p.grad_x0, row, p.width), d, p.width, dots[0] * g);
        if (p.grad_x)
          store(row_of<T>(p.grad_x, row, p.width), d, p.width, p.residual ? dx + g : dx);
      });
    });
    __syncthreads();
    if (p.grad_weight) {
      add_columns<T>(workspace[share], is_first, 1, p.width, p.x, p.grad, first, rows, ds,
                     [](int, int64_t) { return Quad<A>{1}; });
    }
    is_first = false;
    __syncthreads();
  });
}

}  // namespace

void cross_forward(const CrossForward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    const CrossTiling<T> tiling(p.rows, p.width);
    Plan plan;
    const auto weights = plan.stage(CrossWeights<T>{p.weight, p.bias, 1, p.width});
    plan.run(forward<T>, tiling.tiles, p, tiling, weights);
  });
}

void cross_backward(const CrossBackward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    const CrossTiling<T> tiling(p.rows, p.width);
    const Gradients gradients{{p.grad_weight, p.grad_bias}, {p.width, p.width}};
    Plan plan;
    const auto ds = plan.reserve<Wide<T>>(tiling.rows);
    const auto weights = plan.stage(CrossWeights<T>{p.weight, nullptr, 1, p.width});
    const auto share = plan.reserve_share<Wide<T>>(gradients);
    plan.run(backward<T>, tiling.tiles, p, tiling, weights, ds, share);
    plan.sum<T>(share, gradients);
  });
}

}  // namespace crosskern::cuda
