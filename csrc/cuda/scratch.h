// A block's working memory. Each region is in shared memory if there is room, and otherwise in a
// slice of device memory that is the block's own, so that one kernel serves every size.
#pragma once

#include "tasks.h"

namespace crosskern::cuda {

template <class Item>
struct Region {
  int64_t offset;
  bool is_shared;
};

struct Workspace {
  template <class Item>
  DEVICE Item* of_block(int64_t block, Region<Item> region) const {
    char* start = region.is_shared ? shared_memory : slices + block * slice_bytes;
    return reinterpret_cast<Item*>(start + region.offset);
  }

  template <class Item>
  DEVICE Item* operator[](Region<Item> region) const {
    return of_block(blockIdx.x, region);
  }

  char* slices;
  int64_t slice_bytes;
};

// Weights, widened and laid out for a kernel. Each block fills its shared memory with them, unless
// they are so large that an earlier launch has put one copy in device memory.
//
// A Weights has an Item type, size(), blocks() and fill(target, block, blocks).
template <class Weights>
struct Staged {
  using Item = typename Weights::Item;

  DEVICE const Item* get() const {
    if (filled) return filled;
    Item* target = Workspace{}[region];
    weights.fill(target, 0, 1);
    __syncthreads();
    return target;
  }

  Weights weights;
  Region<Item> region;
  const Item* filled;
};

}  // namespace crosskern::cuda
