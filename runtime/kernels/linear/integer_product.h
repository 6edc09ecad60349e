// Multiplies rounded inputs by integer weights. A block's dot product is exact, and is then scaled to a
// float.
//
// The instructions multiply unsigned bytes by signed ones. With int8 weights the inputs are made unsigned,
// and with int4 the weights are. Either way, a block's sum starts from the value that cancels the offset.
#pragma once

#include "linear/tiling.h"

namespace tensorsmith::linear {
namespace {

// `kSteps` steps are added in one turn of the inner loop. With int4 they share 16-bit sums, of which four
// steps fill at most 4 * 4 * 15 * 127 = 30480. With int8, the headroom allows one step.
template <class V, Format kFormat, int kSteps, bool kStreamed>
struct IntegerProduct {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  static constexpr int kRows = V::kIntegerRows;
  static constexpr int64_t kCodeBytes = 1;
  static constexpr bool kInt4 = kFormat == Format::kInt4;
  static constexpr bool kNibbles = kInt4 && kStreamed;
  static constexpr int64_t kStepBytes = (kNibbles ? 2 : 4) * sizeof(Ints);

  static TENSORSMITH_INLINE Ints load_codes(const uint8_t* step, int half, int vector) {
    if constexpr (kNibbles) return (load<Ints>(step + vector * sizeof(Ints)) >> (4 * half)) & 0x0f0f0f0f;
    return load<Ints>(step + (2 * half + vector) * sizeof(Ints));
  }

  static const uint8_t* expand(const Weights&, const Slice& slice, uint8_t* buffer) {
    if constexpr (!kNibbles) return slice.codes;
    const uint8_t* step = slice.codes;
    uint8_t* to = buffer;
    for (int64_t input = slice.first; input < slice.last; input += kStep, step += kStepBytes) {
      TENSORSMITH_UNROLL
      for (int part = 0; part < 4; ++part, to += sizeof(Ints))
        store(to, load_codes(step, part / 2, part % 2));
    }
    return buffer;
  }

  // Two multiplications share one widening: five operations, where adding each half alone takes six.
  template <int kCount>
  static TENSORSMITH_INLINE void add_int8_step(const uint8_t* step, const uint8_t* x, int64_t stride,
                                               Ints (&totals)[kCount][2]) {
    Ints codes[2][2];
    TENSORSMITH_UNROLL
    for (int part = 0; part < 4; ++part) {
      codes[part / 2][part % 2] = load_codes(step, part / 2, part % 2);
      V::pin(codes[part / 2][part % 2]);
    }
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) {
      const Ints first = V::splat(load<int32_t>(x + r * stride)),
                 second = V::splat(load<int32_t>(x + r * stride + 4));
      TENSORSMITH_UNROLL
      for (int v = 0; v < 2; ++v) {
        if constexpr (V::kWideProducts) {
          totals[r][v] =
              V::add_products(V::add_products(totals[r][v], first, codes[0][v]), second, codes[1][v]);
        } else {
          totals[r][v] += V::widen(V::add_products(V::products(first, codes[0][v]), second, codes[1][v]));
        }
        V::pin(totals[r][v]);
      }
    }
  }

  // The products of one turn, which `widen` makes 32-bit sums of.
  template <int kCount>
  static TENSORSMITH_INLINE void multiply_int4_steps(const uint8_t* steps, const uint8_t* x, int64_t stride,
                                                     Ints (&sums)[kCount][2]) {
    TENSORSMITH_UNROLL
    for (int half = 0; half < 2 * kSteps; ++half) {
      const uint8_t* step = steps + half / 2 * kStepBytes;
      const Ints codes[2] = {load_codes(step, half % 2, 0), load_codes(step, half % 2, 1)};
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Ints inputs = V::splat(load<int32_t>(x + r * stride + 4 * half));
        TENSORSMITH_UNROLL
        for (int v = 0; v < 2; ++v) {
          if constexpr (V::kWideProducts) {
            sums[r][v] = V::add_products(half ? sums[r][v] : Ints{}, codes[v], inputs);
          } else {
            sums[r][v] = half ? V::add_products(sums[r][v], codes[v], inputs) : V::products(codes[v], inputs);
          }
          V::pin(sums[r][v]);
        }
      }
    }
  }

  static TENSORSMITH_INLINE Ints widen(Ints sums) {
    if constexpr (V::kWideProducts) {
      return sums;
    } else {
      return V::widen(sums);
    }
  }

  // Asks for a turn's worth of the weights to come. See `Slice::ahead`.
  static TENSORSMITH_INLINE void fetch(const uint8_t* step, const uint8_t*& ahead) {
    constexpr int64_t kPackedBytes = kSteps * (kInt4 ? 2 : 4) * sizeof(Ints);
    TENSORSMITH_UNROLL
    for (int64_t byte = 0; byte < (kStreamed ? kPackedBytes : kPackedBytes / 2); byte += kCacheLine)
      kStreamed ? prefetch(step, kStreamAhead<V> + byte) : prefetch(ahead, byte);
    if constexpr (!kStreamed) ahead += kPackedBytes / 2;
  }

  template <int kCount>
  __attribute__((noinline)) static void add(const Job& job, const Slice& slice, int64_t row,
                                            float* __restrict sums) {
    const Weights& weights = job.weights;
    const int64_t stride = weights.depth;
    const uint8_t *step = slice.codes, *ahead = slice.ahead;
    const uint8_t* x = job.rounded.codes + row * stride + slice.first;
    const uint8_t* const last = x + (slice.last - slice.first);

    for (int64_t block = slice.first_block; x < last; ++block) {
      const int64_t panel_block = slice.panel * weights.blocks + block,
                    row_block = row * weights.blocks + block;
      if constexpr (!kInt4) {
        TENSORSMITH_UNROLL
        for (int64_t byte = 0; byte < int64_t{2 * sizeof(Ints)}; byte += kCacheLine)
          prefetch(weights.starts, panel_block * 2 * sizeof(Ints) + kScalesAhead * sizeof(int32_t) + byte);
      }
      Ints totals[kCount][2];
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        for (int v = 0; v < 2; ++v) {
          totals[r][v] = kInt4 ? V::splat(job.rounded.starts[row_block + r * weights.blocks])
                               : load<Ints>(weights.starts + (panel_block * 2 + v) * V::kLanes);
        }
      }

      const uint8_t* const end = x + std::min<int64_t>(weights.block_size, last - x);
      do {
        fetch(step, ahead);
        if constexpr (kInt4) {
          Ints products[kCount][2];
          multiply_int4_steps(step, x, stride, products);
          TENSORSMITH_UNROLL
          for (int r = 0; r < kCount; ++r) {
            for (int v = 0; v < 2; ++v) totals[r][v] += widen(products[r][v]);
          }
        } else {
          TENSORSMITH_UNROLL
          for (int s = 0; s < kSteps; ++s)
            add_int8_step(step + s * kStepBytes, x + s * kStep, stride, totals);
        }
        step += kSteps * kStepBytes;
        x += kSteps * kStep;
      } while (x < end);
      // Without this, GCC keeps a second copy of each sum throughout the loop above.
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        for (int v = 0; v < 2; ++v) V::pin(totals[r][v]);
      }

      const Floats scales[2] = {load_scales<V>(weights, panel_block, 0),
                                load_scales<V>(weights, panel_block, 1)};
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const Floats row_scale = V::splat(job.rounded.scales[row_block + r * weights.blocks]);
        for (int v = 0; v < 2; ++v) {
          float* sum = sums + r * kTileColumns + v * V::kLanes;
          store(sum, V::multiply_add(to_floats<V>(totals[r][v]) * scales[v], row_scale, load<Floats>(sum)));
        }
      }
    }
  }
};

}  // namespace
}  // namespace tensorsmith::linear
