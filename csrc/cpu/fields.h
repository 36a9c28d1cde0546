// Reads (B, F, K) embeddings through their mask.
#pragma once

#include "access.h"

namespace crosskern::cpu::CROSSKERN_ISA {

// All ones for a present field, and zero for an absent one.
template <class A>
using Presence = IntFor<A>;

// Clears bits, where a product with zero would let a NaN through. A branch would be mispredicted.
template <class V>
INLINE V keep_if(V value, Presence<Element<V>> presence) {
  return (V)((IntVec<Element<V>>)value & presence);
}

// A field with no partner counts as absent, so that its row gives zeros whatever it holds.
template <class A>
void read_presence(const FmInputs& p, int64_t first_row, int64_t rows, Presence<A>* presence) {
  const int64_t fields = p.fields;
  const uint8_t* __restrict mask = p.embeddings.mask + first_row * fields;
  for (int64_t i = 0; i < rows * fields; ++i) presence[i] = mask[i] ? -1 : 0;
  for (int64_t row = 0; row < rows; ++row, presence += fields) {
    Presence<A> minus_count = 0;
    for (int64_t f = 0; f < fields; ++f) minus_count += presence[f];
    if (minus_count == -1) std::fill_n(presence, fields, 0);
  }
}

template <class T>
INLINE Strided<const T> fields_of(const FmInputs& p, int64_t row) {
  const Fields& e = p.embeddings;
  return {static_cast<const T*>(e.data) + row * e.row_stride, e.field_stride};
}

}  // namespace crosskern::cpu::CROSSKERN_ISA
