// FM pooling. The equations are in cpu/fm_pool.h. A thread takes N columns of one row.
#include "fields.h"
#include "launch.h"

namespace crosskern::cuda {
namespace {

template <class T, int N>
struct Columns {
  using Values = Pack<Wide<T>, N>;

  // Calls body(field, values), with zeros for an absent field. Several loads are in flight at once.
  template <class Body>
  DEVICE void each_field(Body body) const {
    constexpr int kBatch = N == 1 ? 8 : 4;
    for (int64_t first = 0; first < p.fields; first += kBatch) {
      Pack<T, N> stored[kBatch] = {};
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (first + i < p.fields && presence[first + i]) {
          stored[i] = load_stored<N>(field_of<T>(p, row, first + i), index, p.width);
        }
      }
      UNROLL for (int i = 0; i < kBatch; ++i) {
        if (first + i < p.fields) body(first + i, convert<Wide<T>>(stored[i]));
      }
    }
  }

  const FmInputs& p;
  int64_t row, index;
  Presence presence;
};

template <class T, int N, class Body>
DEVICE void for_each_columns(const FmInputs& p, Body body) {
  const int64_t packs = ceil_div(p.width, N);
  for_each_tile(p.rows * packs, kThreads, [&](int64_t first, int count) {
    const int64_t item = first + threadIdx.x, row = item / packs;
    if (item < first + count) body(Columns<T, N>{p, row, item % packs, Presence(p, row)});
  });
}

template <class T, int N>
KERNEL(2)
void forward(FmForward p) {
  using Values = Pack<Wide<T>, N>;
  for_each_columns<T, N>(p, [&](const Columns<T, N>& own) {
    Values before = {}, sum = {};
    own.each_field([&](int64_t field, Values value) {
      if (field > 0) sum += value * before;
      before += value;
    });
    store(row_of<T>(p.out, own.row, p.width), own.index, p.width, sum);
  });
}

// A thread has no room for F sums. It keeps the total with its rounding error (Knuth's two-sum),
// so that taking one large field away again does not cancel the rest.
template <class T, int N>
KERNEL(2)
void backward(FmBackward p) {
  using Values = Pack<Wide<T>, N>;
  for_each_columns<T, N>(p, [&](const Columns<T, N>& own) {
    const Values g = load<N>(row_of<T>(p.grad, own.row), own.index, p.width);
    Values total = {}, error = {};
    own.each_field([&](int64_t, Values value) {
      const Values sum = total + value, taken = sum - total;
      error += (total - (sum - taken)) + (value - taken);
      total = sum;
    });
    own.each_field([&](int64_t field, Values value) {
      store(row_of<T>(p.grad_embeddings, own.row * p.fields + field, p.width), own.index, p.width,
            own.presence[field] ? g * (total - value + error) : Values{});
    });
  });
}

// Quads, unless they would be split or would leave a warp reading many short pieces.
template <class Params>
void launch_fm(const Params& p, void (*by_one)(Params), void (*by_four)(Params)) {
  const bool quads = p.width % 4 == 0 && p.width >= 32;
  launch(quads ? by_four : by_one, ceil_div(p.rows * p.width / (quads ? 4 : 1), kThreads), 0, p);
}

}  // namespace

void fm_pool_forward(const FmForward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    launch_fm(p, forward<decltype(stored), 1>, forward<decltype(stored), 4>);
  });
}

void fm_pool_backward(const FmBackward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    launch_fm(p, backward<decltype(stored), 1>, backward<decltype(stored), 4>);
  });
}

}  // namespace crosskern::cuda
