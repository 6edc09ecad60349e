// Chooses the integer product that fits a layer.
#pragma once

#include "linear/integer_product.h"
#include "linear/short_blocks.h"

namespace tensorsmith::linear {
namespace {

template <class V>
void multiply_integers(const Job& job, const Tile& tile) {
  constexpr Format kInt8 = Format::kInt8, kInt4 = Format::kInt4;
  if (job.weights.format == kInt8) {
    multiply<V, IntegerProduct<V, kInt8, 2, true>, IntegerProduct<V, kInt8, 2, false>>(job, tile);
  } else if (job.weights.block_size == 2 * kStep) {
    multiply<V, ShortBlockProduct<V, 2, true>, ShortBlockProduct<V, 2, false>>(job, tile);
  } else if (job.weights.block_size == 4 * kStep) {
    multiply<V, ShortBlockProduct<V, 4, true>, ShortBlockProduct<V, 4, false>>(job, tile);
  } else {
    multiply<V, IntegerProduct<V, kInt4, 4, true>, IntegerProduct<V, kInt4, 4, false>>(job, tile);
  }
}

}  // namespace
}  // namespace tensorsmith::linear
