// AFM pooling, backward, from the saved attention and ReLU pattern. The equations are in
// cpu/afm_pool_backward.h. Both products with the pattern are additions under a predicate.
#include "afm_chunk.h"

namespace crosskern::cuda {
namespace {

// A thread multiplies this many pairs by each weight that it loads. More would spill registers.
template <class A>
constexpr int kThreadPairs = sizeof(A) == 4 ? 3 : 2;

// A thread sums G for this many units and a quad of K.
template <class A>
constexpr int kThreadUnits = 32 / sizeof(A);
template <class A>
using UnitSums = Pack<Quad<A>, kThreadUnits<A>>;

template <class T>
struct BackwardShape : ChunkShape<Wide<T>> {
  using A = Wide<T>;

  BackwardShape(const AfmBackward& p, const Gradients& gradients, Plan& plan)
      : ChunkShape<A>(p, 768, plan) {
    const int64_t capacity = this->capacity();
    ds = plan.reserve<A>(capacity);
    kept = plan.reserve<A>(capacity);
    grad = plan.reserve<Quad<A>>(this->rows * this->stride);
    if (p.grad_embeddings) {
      weights = plan.stage(AfmWeights<T>{p.weight, p.bias, p.score, p.units, p.width, true});
      span = std::clamp<int64_t>((24 << 10) / sizeof(Quad<A>) / capacity, 1, this->quads);
      dz = plan.reserve<Quad<A>>(span * capacity);
    }
    unit_items = p.grad_weight ? ceil_div(p.units, kThreadUnits<A>) * (this->quads + 1) : 0;
    sums = plan.reserve<UnitSums<A>>(unit_items);
    share = plan.reserve_share<A>(gradients);
  }

  Region<A> ds, kept, share;  // `kept` is r a
  Region<Quad<A>> grad, dz = {};
  Staged<AfmWeights<T>> weights = {};
  int span = 0;  // quads of dz that are held for each pair at a time
  // For each group of units, its quads of G and then one that starts with n.
  Region<UnitSums<A>> sums;
  int64_t unit_items;
};

template <class T>
class Backward {
  using A = Wide<T>;

 public:
  DEVICE Backward(Workspace workspace, const AfmBackward& p, const BackwardShape<T>& shape)
      : workspace_(workspace), p_(p), shape_(shape), chunk_(workspace, shape) {}

  DEVICE void run() const {
    const Quad<A>* weights = p_.grad_embeddings ? shape_.weights.get() : nullptr;
    for (int64_t i = threadIdx.x; i < shape_.unit_items; i += kThreads) {
      workspace_[shape_.sums][i] = {};
    }
    for_each_tile(p_.rows, shape_.rows, [&](int64_t first, int rows) {
      read_grad(first, rows);
      chunk_.template read_rows<T>(p_, shape_, first, rows);
      find_ds(first * shape_.pairs, rows);
      __syncthreads();
      const uint16_t* bits = p_.relu_bits + first * shape_.pairs;
      for (int k = 0; weights && k < shape_.quads; k += shape_.span) {
        const int span = std::min(shape_.span, shape_.quads - k);
        find_dz(weights, bits, rows * shape_.pairs, k, span);
        __syncthreads();
        gather(first, rows, k, span);
        __syncthreads();
      }
      add_unit_sums(bits, rows * shape_.pairs);
      __syncthreads();
    });
    if (p_.grad_weight) finish();
  }

 private:
  DEVICE Quad<A>* grad(int row) const { return workspace_[shape_.grad] + row * shape_.stride; }
  DEVICE int64_t plane_stride() const { return p_.rows * shape_.pairs; }

  DEVICE void read_grad(int64_t first, int rows) const {
    for (int i = threadIdx.x; i < rows * shape_.quads; i += kThreads) {
      const int row = i / shape_.quads, k = i % shape_.quads;
      grad(row)[k] = load(row_of<T>(p_.grad, first + row), k, p_.width);
    }
  }

  // A team takes a row.
  DEVICE void find_ds(int64_t first_pair, int rows) const {
    const int pairs = shape_.pairs;
    const Team team = Team::sharing(rows, pairs);
    const DropoutFactors<A> dropout(p_);
    team.each(rows, [&](int row, int lane) {
      const int64_t begin = first_pair + row * pairs;
      const A* a = static_cast<const A*>(p_.attention) + begin;
      A *ds = workspace_[shape_.ds] + row * pairs, *kept = workspace_[shape_.kept] + row * pairs;
      A mean = 0;
      for (int i = lane; i < pairs; i += team.size) {
        const Slots pair = chunk_.slots[row * pairs + i];
        const A attention = a[i], factor = dropout[begin + i];
        Quad<A> sum = {};
        for (int k = 0; k < shape_.quads; ++k) sum += grad(row)[k] * chunk_.z(pair, k);
        A da = factor * ((sum[0] + sum[1]) + (sum[2] + sum[3]));
        // An absent pair's attention is a constant, and the gradient of its logarithm is not
        // finite.
        if (p_.grad_attention && attention != 0) {
          da += static_cast<const A*>(p_.grad_attention)[begin + i];
        }
        ds[i] = da;
        kept[i] = factor * attention;
        mean += attention * da;
      }
      mean = team.sum(mean);
      for (int i = lane; i < pairs; i += team.size) ds[i] = a[i] * (ds[i] - mean);
    });
  }

  // A thread takes one quad of some pairs.
  DEVICE void find_dz(const Quad<A>* weights, const uint16_t* bits, int count, int first_quad,
                      int span) const {
    constexpr int M = kThreadPairs<A>;
    const int groups = ceil_div(count, M), planes = bit_planes(p_.units);
    for (int item = threadIdx.x; item < groups * span; item += kThreads) {
      const int group = item % groups, k = first_quad + item / groups;
      Quad<A> sums[M] = {};
      for (int plane = 0; plane < planes; ++plane) {
        const Quad<A>* w = weights + (plane * int64_t{shape_.quads + 1} + k) * kUnitsPerPlane;
        uint32_t on[M];
        UNROLL for (int m = 0; m < M; ++m) {
          on[m] = bits[plane * plane_stride() + std::min(group + m * groups, count - 1)];
        }
        UNROLL for (int t = 0; t < kUnitsPerPlane; ++t) {
          const Quad<A> weight = w[t];
          UNROLL for (int m = 0; m < M; ++m) {
            if (on[m] >> t & 1) sums[m] += weight;
          }
        }
      }
      UNROLL for (int m = 0; m < M; ++m) {
        const int pair = group + m * groups;
        if (pair >= count) break;
        workspace_[shape_.dz][item / groups * count + pair] =
            workspace_[shape_.kept][pair] * grad(pair / shape_.pairs)[k] +
            workspace_[shape_.ds][pair] * sums[m];
      }
    }
  }

  // A team takes one quad of one field, and collects it from the field's pairs: nothing scatters.
  DEVICE void gather(int64_t first, int rows, int first_quad, int span) const {
    const int fields = shape_.fields, items = rows * fields * span;
    const Team team = Team::sharing(items, fields);
    team.each(items, [&](int item, int lane) {
      const int slot = item / span, k = first_quad + item % span;
      const int row = slot / fields, i = slot % fields;
      const Quad<A>* dz = workspace_[shape_.dz] + (item % span * rows + row) * shape_.pairs;
      Quad<A> sum = {};
      for (int j = lane; j < fields; j += team.size) {
        if (j == i) continue;
        sum += dz[pair_index(std::min(i, j), std::max(i, j), fields)] * chunk_[slot - i + j][k];
      }
      sum = team.sum(sum);
      if (lane != 0) return;
      store(row_of<T>(p_.grad_embeddings, first * fields + slot, p_.width), k, p_.width,
            !p_.embeddings.mask || chunk_.present[slot] ? sum : Quad<A>{});
    });
  }

  // A team takes one item of the sums, and its threads share the pairs.
  DEVICE void add_unit_sums(const uint16_t* bits, int count) const {
    constexpr int N = kThreadUnits<A>, kSpan = 256;
    const Team team = Team::sharing(shape_.unit_items, ceil_div(count, 8));
    team.each(shape_.unit_items, [&](int64_t item, int lane) {
      const int unit = item / (shape_.quads + 1) * N, k = item % (shape_.quads + 1);
      const uint16_t* plane = bits + unit / kUnitsPerPlane * plane_stride();
      const A* ds = workspace_[shape_.ds];
      // In spans, which bounds the rounding error.
      for (int64_t begin = 0; begin < count; begin += kSpan * team.size) {
        const int end = std::min<int64_t>(count - begin, kSpan * team.size);
        UnitSums<A> sums = {};
        for (int i = lane; i < end; i += team.size) {
          const int pair = begin + i;
          const uint32_t on = plane[pair] >> unit % kUnitsPerPlane;
          const Quad<A> term =
              ds[pair] * (k < shape_.quads ? chunk_.z(chunk_.slots[pair], k) : Quad<A>{1});
          UNROLL for (int t = 0; t < N; ++t) {
            if (on >> t & 1) sums[t] += term;
          }
        }
        sums = team.sum(sums);
        if (lane == 0) workspace_[shape_.sums][item] += sums;
      }
    });
  }

  // The block's share of dW, dbias and dscore, from its G and n. A team takes a unit.
  DEVICE void finish() const {
    constexpr int N = kThreadUnits<A>;
    const int64_t units = p_.units, width = p_.width;
    A *grad_weight = workspace_[shape_.share], *grad_bias = grad_weight + units * width;
    const Team team = Team::of(std::min(shape_.quads, int{kWarp}));
    team.each(units, [&](int64_t t, int lane) {
      const UnitSums<A>* sums = workspace_[shape_.sums] + t / N * (shape_.quads + 1);
      const A score = A(static_cast<const T*>(p_.score)[t]), n = sums[shape_.quads][t % N][0];
      A dot = 0;
      for (int k = lane; k < shape_.quads; k += team.size) {
        add_dot(dot, sums[k][t % N], load(row_of<T>({p_.weight, width}, t), k, width));
        store(grad_weight + t * width, k, width, score * sums[k][t % N]);
      }
      dot = team.sum(dot);
      if (lane != 0) return;
      grad_bias[t] = score * n;
      grad_bias[units + t] = p_.bias ? dot + A(static_cast<const T*>(p_.bias)[t]) * n : dot;
    });
  }

  Workspace workspace_;
  const AfmBackward& p_;
  const BackwardShape<T>& shape_;
  Chunk<A> chunk_;
};

template <class T>
KERNEL(sizeof(T) == 8 ? 1 : 2)
void backward(Workspace workspace, AfmBackward p, BackwardShape<T> shape) {
  Backward<T>(workspace, p, shape).run();
}

}  // namespace

void afm_pool_backward(const AfmBackward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    const Gradients gradients{{p.grad_weight, p.grad_bias, p.grad_score},
                              {p.units * p.width, p.units, p.units}};
    Plan plan;
    const BackwardShape<T> shape(p, gradients, plan);
    plan.run(backward<T>, shape.count, p, shape);
    plan.sum<T>(shape.share, gradients);
  });
}

}  // namespace crosskern::cuda
