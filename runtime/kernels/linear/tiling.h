// The order in which a tile's product is computed, which is the same for float and integer products.
//
// Every sum takes its inputs in order, with the same operations, whichever way its tile is cut. So a row's
// result does not depend on the other rows or on the number of threads.
#pragma once

#include "linear/epilogue.h"
#include "lora/kernel.h"

namespace tensorsmith::linear {
namespace {

// The weights that many rows go over in turn take half of a first-level cache.
constexpr int64_t kSliceBytes = 16 << 10;
// With so few rows, memory sets the pace, and weights are decoded in registers as they stream past. A product
// whose registers hold more rows streams for as many.
constexpr int kFewRows = 4;
// Wider vectors use the bytes up sooner, so they ask for them earlier.
template <class V>
constexpr int64_t kStreamAhead = V::kLanes >= 16 ? 4096 : 1024;
// Scales and starts are streams of their own, too thin for the CPU to see them coming.
constexpr int64_t kScalesAhead = 256;

// Inputs `first` to `last` of one panel. `first` starts a block.
struct Slice {
  int64_t panel, first, last, first_block;
  const uint8_t* codes;
  // Packed codes that are read next, or else these. While the first group of rows is multiplied, half a
  // slice's worth is fetched from here, and while the others are, the second half.
  const uint8_t *ahead = nullptr, *later = nullptr;
};

template <class V>
TENSORSMITH_INLINE typename V::Floats load_scales(const Weights& weights, int64_t panel_block, int vector) {
  const int64_t at = (panel_block * 2 + vector) * V::kLanes;
  if (vector == 0) prefetch(weights.scales, (at + kScalesAhead) * (weights.half_scales ? 2 : 4));
  return weights.half_scales ? V::load_halves(weights.scales + 2 * at)
                             : load<typename V::Floats>(weights.scales + 4 * at);
}

// Covers `rows` rows with groups of `kRows`, and what is left with smaller groups.
template <class Product, int kRows>
TENSORSMITH_INLINE void add_rows(const Job& job, Slice& slice, int64_t row, int64_t rows, float* sums) {
  for (; rows >= kRows; row += kRows, rows -= kRows, sums += kRows * kTileColumns) {
    Product::template add<kRows>(job, slice, row, sums);
    slice.ahead = slice.later;
  }
  if constexpr (kRows > 1)
    add_rows<Product, (kRows > 4 ? 4 : kRows > 2 ? 2 : 1)>(job, slice, row, rows, sums);
}

// Both products have `add<rows>(job, slice, row, sums)` for up to `kRows` rows. `Streamed` reads packed
// weights. `Cached` reads what `Streamed::expand` makes of them, which has `kCodeBytes` for each code.
template <class V, class Streamed, class Cached>
void multiply(const Job& job, const Tile& tile) {
  constexpr int64_t kPanel = 2 * V::kLanes;
  const Weights& weights = job.weights;
  const int64_t input_bytes = kPanel * bits_of(weights.format) / 8;
  auto codes_at = [&](int64_t panel, int64_t input) {
    return weights.codes + panel * weights.panel_bytes + input * input_bytes;
  };

  if (job.adapters) lora::fetch<V>(job, tile);
  alignas(kCacheLine) float sums[kTileRows * kTileColumns];
  for (int64_t row = 0; row < tile.rows; ++row) {
    std::memset(sums + row * kTileColumns, 0, tile.panels * kPanel * sizeof(float));
  }

  if (tile.rows <= std::max(Streamed::kRows, kFewRows)) {
    for (int64_t p = 0; p < tile.panels; ++p) {
      Slice slice{tile.first_panel + p, 0, weights.depth, 0, codes_at(tile.first_panel + p, 0)};
      add_rows<Streamed, Streamed::kRows>(job, slice, tile.first_row, tile.rows, sums + p * kPanel);
    }
  } else {
    constexpr int64_t kDepth = std::max(kLargestBlock, kSliceBytes / (kPanel * Cached::kCodeBytes));
    alignas(kCacheLine) uint8_t expanded[kDepth * kPanel * Cached::kCodeBytes];
    for (int64_t first = 0; first < weights.depth; first += kDepth) {
      const int64_t last = std::min(first + kDepth, weights.depth);
      for (int64_t p = 0; p < tile.panels; ++p) {
        const int64_t panel = tile.first_panel + p;
        Slice slice{panel, first, last, first / weights.block_size, codes_at(panel, first)};
        slice.ahead = slice.codes;
        if (p + 1 == tile.panels && last < weights.depth) {
          slice.ahead = codes_at(tile.first_panel, last);
        } else if (panel + 1 < weights.panels) {
          slice.ahead = codes_at(panel + 1, p + 1 < tile.panels ? first : 0);
        }
        slice.later = slice.ahead + (last - first) * input_bytes / 2;
        slice.codes = Streamed::expand(weights, slice, expanded);
        add_rows<Cached, Cached::kRows>(job, slice, tile.first_row, tile.rows, sums + p * kPanel);
      }
    }
  }
  if (job.adapters) lora::add<V>(job, tile, sums);
  finish<V>(job, tile, sums);
}

}  // namespace
}  // namespace tensorsmith::linear
