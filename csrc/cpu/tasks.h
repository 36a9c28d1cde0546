// Splits rows between threads, and a thread's rows into register tiles.
#pragma once

#include "scratch.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// One contiguous range of rows per task. The split depends only on the sizes and the thread count,
// so sums taken per task and then in task order give the same bits on a repeat.
class Tasks {
 public:
  // `row_cost` is a rough count of the vector operations in one row.
  Tasks(int64_t rows, int64_t row_cost) : rows_(rows) {
    const double worthwhile = double(rows) * double(row_cost + 1) / kLeastCost;
    const int64_t most = worthwhile < 2 ? 1 : std::min(rows, thread_count());
    const int64_t wanted = std::max<int64_t>(1, std::min<double>(most, worthwhile));
    share_ = std::max<int64_t>(1, ceil_div(rows, wanted));
    if (share_ > 8 * kRowMultiple) share_ = round_up(share_, kRowMultiple);
    count_ = std::max<int64_t>(1, ceil_div(rows, share_));
  }

  int64_t rows_per_task() const { return share_; }

  // Calls body(task, begin, end).
  template <class Body>
  void run(Body body) const {
    auto run_tasks = [&](int64_t first, int64_t last) {
      for (int64_t task = first; task < last; ++task) {
        body(task, task * share_, std::min(rows_, (task + 1) * share_));
      }
    };
    if (count_ == 1) return run_tasks(0, 1);
    parallel_for(count_, call<decltype(run_tasks)>, &run_tasks);
  }

  // One Workspace per task, made on the calling thread, where a failed allocation can be reported.
  template <class Workspace, class... Arguments>
  std::vector<Workspace> make(const Arguments&... arguments) const {
    std::vector<Workspace> workspaces;
    workspaces.reserve(count_);
    for (int64_t task = 0; task < count_; ++task) workspaces.emplace_back(arguments...);
    return workspaces;
  }

 private:
  // A few microseconds: below this, handing work to another thread costs more than it saves.
  static constexpr double kLeastCost = 16384;
  static constexpr int64_t kRowMultiple = 8;

  template <class Function>
  static void call(int64_t first, int64_t last, void* function) {
    (*static_cast<Function*>(function))(first, last);
  }

  int64_t rows_, share_, count_;
};

// Adds every workspace's totals() into the first one's.
template <class Workspace>
auto* merge_totals(const std::vector<Workspace>& workspaces) {
  const auto& totals = workspaces[0].totals();
  for (size_t task = 1; task < workspaces.size(); ++task) {
    add_to(totals.data(), workspaces[task].totals().data(), totals.size());
  }
  return totals.data();
}

// Enough rows to hide the latency of a multiply-add, and to share each load of a weight.
template <class A>
constexpr int kTileRows = std::min(4, kLanes<A>);

// Calls body(Int<rows>, first) for tiles of kRows, then for the single rows that are left.
template <int kRows, class Body>
INLINE void for_each_tile(int64_t begin, int64_t end, Body body) {
  int64_t row = begin;
  for (; row + kRows <= end; row += kRows) body(Int<kRows>{}, row);
  for (; row < end; ++row) body(Int<1>{}, row);
}

// The Cross kernels pass over a strip of rows several times, while it is in cache.
// Each pass is a loop of its own, so narrow rows do not pay its set-up tile by tile.
template <class T>
struct Strips {
  static constexpr int kMostRows = 64;

  Strips(int64_t batch_rows, int64_t width, int tile_rows, int64_t strip_bytes) {
    const int64_t row_bytes = width * sizeof(T);
    rows =
        std::clamp<int64_t>(strip_bytes / row_bytes / tile_rows * tile_rows, tile_rows, kMostRows);
    prefetches = batch_rows * row_bytes > (3 << 20);
  }

  // Calls body(first, count) for each strip of [begin, end).
  template <class Body>
  INLINE void each(int64_t begin, int64_t end, Body body) const {
    for (int64_t row = begin; row < end; row += rows) body(row, std::min(rows, end - row));
  }

  int64_t rows;
  // Past the second-level cache, a pass that computes should fetch for the pass that follows.
  bool prefetches;
};

// Calls body(Int<n>) for an n in [1, kMost] that is known only at run time.
template <int kMost, class Body>
INLINE void with_constant(int64_t n, Body body) {
  if constexpr (kMost > 1) {
    if (n < kMost) return with_constant<kMost - 1>(n, body);
  }
  body(Int<kMost>{});
}

// Calls body(inputs, weights) with the gradients that are wanted, as compile-time flags.
template <class Body>
INLINE void with_wanted(bool inputs, bool weights, Body body) {
  if (inputs && weights) body(std::true_type{}, std::true_type{});
  else if (inputs) body(std::true_type{}, std::false_type{});
  else if (weights) body(std::false_type{}, std::true_type{});
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
