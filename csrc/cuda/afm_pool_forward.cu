// AFM pooling, forward. The equations are in cpu/afm_pool_forward.h.
#include <limits>

#include "afm_chunk.h"

namespace crosskern::cuda {
namespace {

// A thread multiplies this many pairs by each weight that it loads. More would spill registers.
template <class A>
constexpr int kThreadPairs = sizeof(A) == 4 ? 4 : 2;

template <class A>
struct ForwardShape : ChunkShape<A> {
  ForwardShape(const AfmInputs& p, Plan& plan) : ChunkShape<A>(p, 3072, plan) {
    const int64_t busy_threads = ceil_div(this->capacity(), kThreadPairs<A>);
    splits = std::min(bit_planes(p.units), ceil_div(kThreads, busy_threads));
    scores = plan.reserve<A>(splits * this->capacity());
  }

  // With few pairs, this many threads share a pair's planes, each with an array of scores.
  int splits;
  Region<A> scores;
};

// A thread's register tile is some pairs by a plane of 16 hidden units.
template <class A>
DEVICE void score_pairs(const AfmForward& p, const ForwardShape<A>& shape, const Chunk<A>& chunk,
                        const Quad<A>* weights, int64_t first_pair, int count, A* scores) {
  constexpr int M = kThreadPairs<A>, N = kUnitsPerPlane;
  const int groups = ceil_div(count, M), planes = bit_planes(p.units);
  for (int item = threadIdx.x; item < groups * shape.splits; item += kThreads) {
    // Neighbouring threads take neighbouring pairs.
    const int group = item % groups, split = item / groups;
    Slots pairs[M];
    UNROLL for (int m = 0; m < M; ++m) {
      pairs[m] = chunk.slots[std::min(group + m * groups, count - 1)];
    }
    A sums[M] = {};
    for (int plane = split; plane < planes; plane += shape.splits) {
      const Quad<A>* w = weights + plane * int64_t{shape.quads + 1} * N;
      A hidden[M][N] = {};
      for (int k = 0; k < shape.quads; ++k, w += N) {
        Quad<A> z[M];
        UNROLL for (int m = 0; m < M; ++m) z[m] = chunk.z(pairs[m], k);
        UNROLL for (int t = 0; t < N; ++t) {
          const Quad<A> weight = w[t];
          UNROLL for (int m = 0; m < M; ++m) add_dot(hidden[m][t], z[m], weight);
        }
      }
      uint32_t bits[M] = {};
      UNROLL for (int t = 0; t < N; ++t) {
        const A bias = w[t][0], score = w[t][1];
        UNROLL for (int m = 0; m < M; ++m) {
          const A value = hidden[m][t] + bias;
          sums[m] += (value <= 0 ? 0 : value) * score;  // In this form a NaN gets through.
          bits[m] |= (value > 0) << t;
        }
      }
      UNROLL for (int m = 0; m < M; ++m) {
        const int pair = group + m * groups;
        if (p.relu_bits && pair < count) {
          p.relu_bits[plane * p.rows * shape.pairs + first_pair + pair] = bits[m];
        }
      }
    }
    UNROLL for (int m = 0; m < M; ++m) {
      if (group + m * groups < count) scores[split * count + group + m * groups] = sums[m];
    }
  }
}

// Saves the attention, and leaves r a in the first array of scores. A team takes a row.
template <class A>
DEVICE void softmax(const AfmForward& p, const ForwardShape<A>& shape, const Chunk<A>& chunk,
                    int64_t first_pair, int rows, A* scores) {
  const Team team = Team::sharing(rows, shape.pairs);
  const DropoutFactors<A> dropout(p);
  team.each(rows, [&](int row, int lane) {
    const int begin = row * shape.pairs;
    A* own = scores + begin;
    A top = std::numeric_limits<A>::lowest(), total = 0;
    for (int i = lane; i < shape.pairs; i += team.size) {
      A score = own[i];
      for (int split = 1; split < shape.splits; ++split)
        score += own[split * rows * shape.pairs + i];
      if (p.embeddings.mask) {
        const Slots pair = chunk.slots[begin + i];
        const bool is_present = chunk.present[pair.first] && chunk.present[pair.second];
        if (!is_present) score = -std::numeric_limits<A>::infinity();
      }
      own[i] = score;
      top = score > top ? score : top;
    }
    top = team.reduce(top, [](A a, A b) { return a > b ? a : b; });
    for (int i = lane; i < shape.pairs; i += team.size) total += own[i] = std::exp(own[i] - top);
    total = team.sum(total);
    // The top pair adds one, so only a row with no pair sums to less.
    const A scale = total < 1 ? 1 : 1 / total;
    for (int i = lane; i < shape.pairs; i += team.size) {
      const A attention = own[i] * scale;
      if (p.attention) static_cast<A*>(p.attention)[first_pair + begin + i] = attention;
      own[i] = attention * dropout[first_pair + begin + i];
    }
  });
}

// A team takes a quad of a row's output, as sum_i e_i (sum_(j>i) r a_ij e_j).
template <class T, class A>
DEVICE void pool(const AfmForward& p, const ForwardShape<A>& shape, const Chunk<A>& chunk,
                 int64_t first, int rows, const A* factors) {
  const int fields = shape.fields;
  const Team team = Team::sharing(rows * shape.quads, fields - 1);
  team.each(rows * shape.quads, [&](int item, int lane) {
    const int row = item / shape.quads, k = item % shape.quads;
    Quad<A> sum = {};
    for (int i = lane; i < fields - 1; i += team.size) {
      const A* factor = factors + row * shape.pairs + pair_index(i, i + 1, fields);
      Quad<A> partners = {};
      for (int j = i + 1; j < fields; ++j) partners += *factor++ * chunk[row * fields + j][k];
      sum += partners * chunk[row * fields + i][k];
    }
    sum = team.sum(sum);
    if (lane == 0) store(row_of<T>(p.out, first + row, p.width), k, p.width, sum);
  });
}

template <class T>
KERNEL(1)
void forward(Workspace workspace, AfmForward p, ForwardShape<Wide<T>> shape,
             Staged<AfmWeights<T>> staged) {
  using A = Wide<T>;
  const Quad<A>* weights = staged.get();
  const Chunk<A> chunk(workspace, shape);
  A* scores = workspace[shape.scores];
  for_each_tile(p.rows, shape.rows, [&](int64_t first, int rows) {
    chunk.template read_rows<T>(p, shape, first, rows);
    score_pairs(p, shape, chunk, weights, first * shape.pairs, rows * shape.pairs, scores);
    __syncthreads();
    softmax(p, shape, chunk, first * shape.pairs, rows, scores);
    __syncthreads();
    pool<T>(p, shape, chunk, first, rows, scores);
    __syncthreads();
  });
}

}  // namespace

void afm_pool_forward(const AfmForward& p) {
  with_stored_type(p.dtype, [&](auto stored) {
    using T = decltype(stored);
    Plan plan;
    const ForwardShape<Wide<T>> shape(p, plan);
    const auto weights =
        plan.stage(AfmWeights<T>{p.weight, p.bias, p.score, p.units, p.width, false});
    plan.run(forward<T>, shape.count, p, shape, weights);
  });
}

}  // namespace crosskern::cuda
