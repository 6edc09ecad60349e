// Multiplies float inputs by weights in any format. Integer ones are decoded to `code * scale` on the way.
#pragma once

#include "linear/tiling.h"

namespace tensorsmith::linear {
namespace {

// A decoder gives the two vectors of weights for one input after another.
template <class V, Format kFormat>
struct PackedDecoder {
  using Floats = typename V::Floats;
  static constexpr bool kScaled = is_integer(kFormat);

  const uint8_t* codes;
  Floats scales[2] = {};

  TENSORSMITH_INLINE void begin_block(const Weights& weights, int64_t panel_block) {
    for (int v = 0; v < 2; ++v) scales[v] = load_scales<V>(weights, panel_block, v);
  }

  TENSORSMITH_INLINE void next(Floats (&pair)[2]) {
    prefetch(codes, kStreamAhead<V>);
    if constexpr (kFormat == Format::kFp32) {
      for (int v = 0; v < 2; ++v) pair[v] = load<Floats>(codes + v * sizeof(Floats));
    } else if constexpr (kFormat == Format::kFp16) {
      for (int v = 0; v < 2; ++v) pair[v] = V::load_halves(codes + 2 * v * V::kLanes);
    } else if constexpr (kFormat == Format::kInt8) {
      for (int v = 0; v < 2; ++v) pair[v] = to_floats<V>(V::load_int8(codes + v * V::kLanes)) * scales[v];
    } else {
      const typename V::Ints bytes = V::load_uint8(codes);
      pair[0] = to_floats<V>((bytes & 15) - kInt4Offset) * scales[0];
      pair[1] = to_floats<V>((bytes >> 4) - kInt4Offset) * scales[1];
    }
    codes += 2 * V::kLanes * bits_of(kFormat) / 8;
  }
};

template <class V>
struct ExpandedDecoder {
  using Floats = typename V::Floats;
  static constexpr bool kScaled = false;

  const uint8_t* codes;

  TENSORSMITH_INLINE void next(Floats (&pair)[2]) {
    for (int v = 0; v < 2; ++v, codes += sizeof(Floats)) pair[v] = load<Floats>(codes);
  }
};

template <class V, class Decoder>
struct FloatProduct {
  using Floats = typename V::Floats;
  static constexpr int kRows = V::kFloatRows;
  static constexpr int64_t kCodeBytes = sizeof(float);

  // Readies the decoder for the block that starts at `input`, and says where that ends.
  static TENSORSMITH_INLINE int64_t begin_block(const Weights& weights, const Slice& slice, Decoder& decoder,
                                                int64_t block, int64_t input) {
    if constexpr (Decoder::kScaled) {
      decoder.begin_block(weights, slice.panel * weights.blocks + block);
      return std::min(input + weights.block_size, slice.last);
    }
    return slice.last;
  }

  static const uint8_t* expand(const Weights& weights, const Slice& slice, uint8_t* buffer) {
    Decoder decoder{slice.codes};
    uint8_t* to = buffer;
    for (int64_t input = slice.first, block = slice.first_block; input < slice.last; ++block) {
      for (const int64_t end = begin_block(weights, slice, decoder, block, input); input < end; ++input) {
        Floats pair[2];
        decoder.next(pair);
        for (int v = 0; v < 2; ++v, to += sizeof(Floats)) store(to, pair[v]);
      }
    }
    return buffer;
  }

  template <int kCount>
  __attribute__((noinline)) static void add(const Job& job, const Slice& slice, int64_t row, float* sums) {
    const int64_t stride = job.weights.inputs;
    const float* x = job.x + row * stride;
    Floats totals[kCount][2];
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) {
      for (int v = 0; v < 2; ++v) totals[r][v] = load<Floats>(sums + r * kTileColumns + v * V::kLanes);
    }
    Decoder decoder{slice.codes};
    for (int64_t input = slice.first, block = slice.first_block; input < slice.last; ++block) {
      for (const int64_t end = begin_block(job.weights, slice, decoder, block, input); input < end; ++input) {
        Floats pair[2];
        decoder.next(pair);
        TENSORSMITH_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const Floats value = V::splat(x[r * stride + input]);
          for (int v = 0; v < 2; ++v) totals[r][v] = V::multiply_add(value, pair[v], totals[r][v]);
        }
      }
    }
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) {
      for (int v = 0; v < 2; ++v) store(sums + r * kTileColumns + v * V::kLanes, totals[r][v]);
    }
  }
};

template <class V, Format kFormat>
void multiply_decoded(const Job& job, const Tile& tile) {
  multiply<V, FloatProduct<V, PackedDecoder<V, kFormat>>, FloatProduct<V, ExpandedDecoder<V>>>(job, tile);
}

template <class V>
void multiply_floats(const Job& job, const Tile& tile) {
  switch (job.weights.format) {
    case Format::kFp32:
      return multiply_decoded<V, Format::kFp32>(job, tile);
    case Format::kFp16:
      return multiply_decoded<V, Format::kFp16>(job, tile);
    case Format::kInt8:
      return multiply_decoded<V, Format::kInt8>(job, tile);
    case Format::kInt4:
      return multiply_decoded<V, Format::kInt4>(job, tile);
  }
}

}  // namespace
}  // namespace tensorsmith::linear
