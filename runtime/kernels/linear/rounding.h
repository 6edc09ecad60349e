// Rounds inputs to 255 levels, with the very float operations of `_round_input` in
// tensorsmith/dialect/linear.py.
#pragma once

#include "vector/functions.h"
#include "vector/memory.h"

namespace tensorsmith::linear {
namespace {

constexpr float kSmallestPeak = 1e-30f;

// Writes the scaled inputs `first` to `last`, with zeros past the row's end, and returns their peak.
template <class V>
TENSORSMITH_INLINE float scale_block(const Job& job, const float* x, int64_t first, int64_t last,
                                     float* scaled) {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  // Magnitudes are compared as integers, among which NaN is the largest.
  Ints peaks = (Ints)V::splat(kSmallestPeak);
  for (int64_t input = first; input < last; input += V::kLanes) {
    Floats values{};
    if (const int64_t left = job.weights.inputs - input; left > 0) {
      values = load_up_to<Floats>(x + input, left);
      if (job.input_scale) values *= load_up_to<Floats>(job.input_scale + input, left);
    }
    store(scaled + (input - first), values);
    const Ints magnitudes = (Ints)Functions<V>::abs(values);
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  int32_t peak = 0;
  for (int lane = 0; lane < V::kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  return load<float>(&peak);
}

template <class V>
void round_rows(const Job& shared_job, int64_t first_row, int64_t last_row) {
  using Ints = typename V::Ints;
  // A copy, so that the compiler knows that stores of codes leave it alone.
  const Job job = shared_job;
  const Weights& weights = job.weights;
  const float rounder = kRounder + (weights.format == Format::kInt8 ? kInputOffset : 0);
  alignas(kCacheLine) float scaled[kLargestBlock];

  for (int64_t row = first_row; row < last_row; ++row) {
    const float* x = job.x + (job.sources ? job.sources[row] : row) * weights.inputs;
    for (int64_t block = 0; block < weights.blocks; ++block) {
      const int64_t first = block * weights.block_size,
                    last = std::min(first + weights.block_size, weights.depth);
      const float peak = scale_block<V>(job, x, first, last, scaled);
      const float factor = 127.0f / peak;
      typename V::Words sums{};
      for (int64_t input = first; input < last; input += V::kLanes) {
        const auto codes = load<typename V::Floats>(scaled + (input - first)) * factor + rounder;
        V::store_codes(job.rounded.codes + row * weights.depth, input, (Ints)codes);
        sums += (typename V::Words)codes;
      }

      const bool finite = peak <= std::numeric_limits<float>::max();
      job.rounded.scales[row * weights.blocks + block] =
          finite ? peak / 127.0f : std::numeric_limits<float>::quiet_NaN();
      if (weights.format == Format::kInt4) {
        // The rounder's bits are all above the low 16, which therefore hold the sum of the codes.
        uint32_t sum = 0;
        for (int lane = 0; lane < V::kLanes; ++lane) sum += sums[lane];
        job.rounded.starts[row * weights.blocks + block] = -kInt4Offset * static_cast<int16_t>(sum);
      }
    }
  }
}

}  // namespace
}  // namespace tensorsmith::linear
