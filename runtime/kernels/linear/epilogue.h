// Turns a tile's sums into outputs while they are in the cache: bias, addend, activation and residual.
#pragma once

#include "vector/functions.h"
#include "vector/memory.h"

namespace tensorsmith::linear {
namespace {

template <class V, Activation kActivation>
TENSORSMITH_INLINE typename V::Floats activate(typename V::Floats y, [[maybe_unused]] float alpha) {
  using F = Functions<V>;
  if constexpr (kActivation == Activation::kRelu) return y < 0.0f ? V::splat(0.0f) : y;
  if constexpr (kActivation == Activation::kLeakyRelu) return y < 0.0f ? y * alpha : y;
  if constexpr (kActivation == Activation::kGelu) return F::gelu(y);
  if constexpr (kActivation == Activation::kGeluTanh) return F::gelu_tanh(y);
  if constexpr (kActivation == Activation::kSilu) return F::silu(y);
  if constexpr (kActivation == Activation::kSigmoid) return F::sigmoid(y);
  if constexpr (kActivation == Activation::kTanh) return F::tanh(y);
  return y;
}

// `job` is a copy, so that the compiler knows that stores to the output leave it alone.
template <class V, Activation kActivation, bool kGated>
void finish_rows(const Job job, const Tile tile, const float* sums) {
  using Floats = typename V::Floats;
  constexpr int64_t kLanes = V::kLanes, kRowsAhead = 4;
  // How many vectors of sums make one vector of outputs.
  constexpr int64_t kParts = kGated ? 2 : 1;
  const int64_t first = tile.first_panel * 2 * kLanes / kParts;
  const int64_t last = std::min(job.width, first + tile.panels * 2 * kLanes / kParts);

  for (int64_t row = tile.first_row; row < tile.first_row + tile.rows; ++row, sums += kTileColumns) {
    for (int64_t column = first; column < last; column += kLanes) {
      const int64_t count = last - column, at = row * job.width + column;
      // A tile's rows are too short and too far apart for the CPU to see them coming.
      prefetch(job.output, (at + kRowsAhead * job.width) * sizeof(float));
      if (job.residual) prefetch(job.residual, (at + kRowsAhead * job.width) * sizeof(float));

      Floats parts[kParts];
      TENSORSMITH_UNROLL
      for (int64_t part = 0; part < kParts; ++part) {
        parts[part] = load<Floats>(sums + (column - first) * kParts + part * kLanes) +
                      load<Floats>(job.weights.bias + column * kParts + part * kLanes);
        if (job.addend)
          parts[part] +=
              load_up_to<Floats>(job.addend + row * job.columns + part * job.width + column, count);
      }
      Floats y = activate<V, kActivation>(parts[0], job.alpha);
      if constexpr (kParts == 2) y *= parts[1];
      if (job.residual) y += load_up_to<Floats>(job.residual + at, count);
      store_up_to(job.output + at, y, count);
    }
  }
}

template <class V, Activation kActivation>
void finish_with(const Job& job, const Tile& tile, const float* sums) {
  job.weights.gated ? finish_rows<V, kActivation, true>(job, tile, sums)
                    : finish_rows<V, kActivation, false>(job, tile, sums);
}

// `sums` is [tile.rows][kTileColumns].
template <class V>
void finish(const Job& job, const Tile& tile, const float* sums) {
  switch (job.activation) {
    case Activation::kNone:
      return finish_with<V, Activation::kNone>(job, tile, sums);
    case Activation::kRelu:
      return finish_with<V, Activation::kRelu>(job, tile, sums);
    case Activation::kLeakyRelu:
      return finish_with<V, Activation::kLeakyRelu>(job, tile, sums);
    case Activation::kGelu:
      return finish_with<V, Activation::kGelu>(job, tile, sums);
    case Activation::kGeluTanh:
      return finish_with<V, Activation::kGeluTanh>(job, tile, sums);
    case Activation::kSilu:
      return finish_with<V, Activation::kSilu>(job, tile, sums);
    case Activation::kSigmoid:
      return finish_with<V, Activation::kSigmoid>(job, tile, sums);
    case Activation::kTanh:
      return finish_with<V, Activation::kTanh>(job, tile, sums);
  }
}

}  // namespace
}  // namespace tensorsmith::linear
