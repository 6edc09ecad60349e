// The integer product for int4 blocks of 16 or 32. A block is then one turn of the loop, and needs no 32-bit
// sums between turns. That frees the registers for more rows.
#pragma once

#include "linear/integer_product.h"

namespace tensorsmith::linear {
namespace {

template <class V, int kSteps, bool kStreamed>
struct ShortBlockProduct : IntegerProduct<V, Format::kInt4, kSteps, kStreamed> {
  using Base = IntegerProduct<V, Format::kInt4, kSteps, kStreamed>;
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  static constexpr int kRows = std::max(V::kIntegerRows, V::kLanes > 4 ? 4 : 2);

  template <int kCount>
  __attribute__((noinline)) static void add(const Job& job, const Slice& slice, int64_t row,
                                            float* __restrict sums) {
    const Weights weights = job.weights;
    const int64_t stride = weights.depth, blocks = weights.blocks;
    const uint8_t *step = slice.codes, *ahead = slice.ahead;
    const uint8_t* x = job.rounded.codes + row * stride + slice.first;
    const uint8_t* const last = x + (slice.last - slice.first);
    const int32_t* starts = job.rounded.starts + row * blocks + slice.first_block;
    const float* row_scales = job.rounded.scales + row * blocks + slice.first_block;

    for (int64_t panel_block = slice.panel * blocks + slice.first_block; x < last; ++panel_block) {
      Base::fetch(step, ahead);
      Ints products[kCount][2];
      Base::multiply_int4_steps(step, x, stride, products);
      const Floats scales[2] = {load_scales<V>(weights, panel_block, 0),
                                load_scales<V>(weights, panel_block, 1)};
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Ints start = V::splat(starts[r * blocks]);
        const Floats row_scale = V::splat(row_scales[r * blocks]);
        TENSORSMITH_UNROLL
        for (int v = 0; v < 2; ++v) {
          float* sum = sums + r * kTileColumns + v * V::kLanes;
          const Floats total = to_floats<V>(Base::widen(products[r][v]) + start);
          store(sum, V::multiply_add(total * scales[v], row_scale, load<Floats>(sum)));
        }
      }
      // The sums stay in memory. GCC would carry them in registers, and spill the products instead.
      if constexpr (kCount > 2) asm volatile("" : : "r"(sums) : "memory");
      step += kSteps * Base::kStepBytes;
      x += kSteps * kStep;
      ++starts, ++row_scales;
    }
  }
};

}  // namespace
}  // namespace tensorsmith::linear
