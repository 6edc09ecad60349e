// Attention's two matrix products, for a few rows at a time, with their sums in registers.
// Each sum adds its terms one by one in order, so its bits do not depend on the rows beside it.
#pragma once

#include "attention/codes.h"

namespace tensorsmith::attention {
namespace {

// Twelve sums, three factors and one vector of codes fill sixteen registers.
constexpr int kRows = 3, kSpan = 4;

// Adds `factors[row * stride] * codes` to `sums[row]`, for the vector of codes at each of `from`.
template <class V, Format kFormat, int kCount, int kVectors>
TENSORSMITH_INLINE void add_term(typename V::Floats (&sums)[kCount][kVectors], const float* factors,
                                 int64_t stride, const uint8_t* const (&from)[kVectors], int64_t offset) {
  typename V::Floats splats[kCount];
  TENSORSMITH_UNROLL
  for (int r = 0; r < kCount; ++r) splats[r] = V::splat(factors[r * stride]);
  TENSORSMITH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const auto codes = Codes<V, kFormat>::load_codes(from[v] + offset);
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) sums[r][v] = V::multiply_add(splats[r], codes, sums[r][v]);
  }
}

// The scores of `kCount` queries against `kSpan` vectors of keys. It prefetches `next_keys`.
template <class V, Format kFormat, int kCount>
__attribute__((noinline)) void score(const float* queries, int64_t size, const uint8_t* const* keys,
                                     int64_t key_stride, const uint8_t* const* next_keys, float* scores) {
  const uint8_t* const from[kSpan] = {keys[0], keys[1], keys[2], keys[3]};
  typename V::Floats sums[kCount][kSpan] = {};
  for (int64_t channel = 0, offset = 0; channel < size; ++channel, offset += key_stride) {
    // A usual block is 16 keys, and a channel of it at most one cache line.
    for (int v = 0; v < kSpan; v += 16 / V::kLanes) prefetch(next_keys[v], offset);
    add_term<V, kFormat>(sums, queries + channel, size, from, offset);
  }
  TENSORSMITH_UNROLL
  for (int r = 0; r < kCount; ++r) {
    TENSORSMITH_UNROLL
    for (int v = 0; v < kSpan; ++v) store(scores + r * kTileKeys + v * V::kLanes, sums[r][v]);
  }
}

// What `mix` adds up: keys `first` to `last` of a tile.
struct Terms {
  const float* weights;  // [rows, kTileKeys]
  const float* fades;    // [rows]: what the sums so far are multiplied by.
  const uint8_t* const* values;
  int64_t first, last;
  const uint8_t* const* next_values;  // To prefetch.
};

// Adds weighted values to `kVectors` vectors of each row of `mixed`, from channel `column` on.
template <class V, Format kFormat, int kCount, int kVectors>
__attribute__((noinline)) void mix(const Terms& terms, int64_t column, float* mixed, int64_t stride) {
  using Floats = typename V::Floats;
  constexpr int64_t kBytes = code_bytes(kFormat);
  Floats sums[kCount][kVectors];
  TENSORSMITH_UNROLL
  for (int r = 0; r < kCount; ++r) {
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = load<Floats>(mixed + r * stride + column + v * V::kLanes) * terms.fades[r];
    }
  }
  for (int64_t key = terms.first; key < terms.last; ++key) {
    for (int64_t line = 0; line < kVectors * V::kLanes * kBytes; line += kCacheLine) {
      prefetch(terms.next_values[key], column * kBytes + line);
    }
    const uint8_t* from[kVectors];
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) from[v] = terms.values[key] + v * V::kLanes * kBytes;
    add_term<V, kFormat>(sums, terms.weights + key, kTileKeys, from, column * kBytes);
  }
  TENSORSMITH_UNROLL
  for (int r = 0; r < kCount; ++r) {
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) store(mixed + r * stride + column + v * V::kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace tensorsmith::attention
