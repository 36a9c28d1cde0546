// Reads (B, F, K) embeddings through their mask.
#pragma once

#include "access.h"

namespace crosskern::cuda {

// A field with no partner counts as absent, so that its row gives zeros whatever it holds.
class Presence {
 public:
  DEVICE Presence(const FmInputs& p, int64_t row)
      : mask_(p.embeddings.mask ? p.embeddings.mask + row * p.fields : nullptr) {
    for (int64_t f = 0; mask_ && f < p.fields && found_ < 2; ++f) found_ += mask_[f] != 0;
  }

  DEVICE bool operator[](int64_t field) const { return !mask_ || (found_ == 2 && mask_[field]); }

 private:
  const uint8_t* mask_;
  int found_ = 0;
};

template <class T>
DEVICE const T* field_of(const FmInputs& p, int64_t row, int64_t field) {
  const Fields& e = p.embeddings;
  return static_cast<const T*>(e.data) + row * e.row_stride + field * e.field_stride;
}

}  // namespace crosskern::cuda
